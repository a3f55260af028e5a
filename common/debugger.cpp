#include "common/debugger.h"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <chrono>
#include <fstream>
#include <string>
#include <thread>

#include "common/log.h"

namespace ddplaunch {
namespace {

bool is_traced() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "TracerPid:") continue;
  return status >> word && word != "0";
}

}  // namespace

void await_debugger() {
  // Most distributions let only an ancestor attach. Allow all processes of the same user.
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
  log_info(fmt::format("this rank waits for a debugger: gdb -p {}", getpid()));
  while (!is_traced()) std::this_thread::sleep_for(std::chrono::milliseconds(50));
}

}  // namespace ddplaunch
