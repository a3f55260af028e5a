// condition_variable::wait is the only function that would need the libstdc++ of GCC 12, which
// RHEL 9 lacks. The linker sends our calls here. The older version differs only for pthread_cancel.

#include <condition_variable>
#include <mutex>

extern "C" {

void older_wait(std::condition_variable* variable, std::unique_lock<std::mutex>& lock);
asm(".symver older_wait, _ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE@GLIBCXX_3.4.11");

void __wrap__ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE(
    std::condition_variable* variable, std::unique_lock<std::mutex>& lock) {
  older_wait(variable, lock);
}
}
