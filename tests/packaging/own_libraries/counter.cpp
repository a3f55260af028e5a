// A variable that others can see is what a shared library cannot hold without -fPIC.
int calls = 0;

int count_call() { return ++calls; }
