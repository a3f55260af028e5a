#include "worker/worker.h"

int main(int argc, char** argv) { return ddplaunch::detail::run_worker(argc, argv); }
