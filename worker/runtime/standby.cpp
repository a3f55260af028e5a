#include "worker/runtime/standby.h"

#include <sys/prctl.h>

#include <array>
#include <csignal>

#include "common/error.h"
#include "proto/standby.h"
#include "worker/status/launcher_link.h"

namespace ddplaunch {

void stand_by_if_asked() {
  const FileDescriptor socket = take_inherited(kStandbyFdVariable);
  if (!socket) return;
  // A scheduler sends these to all of a job's processes, to ask for a checkpoint.
  for (const int signal : {SIGUSR1, SIGUSR2}) std::signal(signal, SIG_IGN);
  std::array<char, 16> name{};
  prctl(PR_GET_NAME, name.data());
  prctl(PR_SET_NAME, "ddp-standby");
  const auto order = proto::receive_order(socket);
  if (!order) _exit(kExitLauncherFailed);
  prctl(PR_SET_NAME, name.data());
  dup2(FileDescriptor(order->stdout_fd).get(), STDOUT_FILENO);
  dup2(FileDescriptor(order->stderr_fd).get(), STDERR_FILENO);
  for (const auto& [variable, value] : order->variables) setenv(variable.c_str(), value.c_str(), 1);
  for (const auto& [variable, fd] : order->fds) {
    fd >= 0 ? setenv(variable.c_str(), std::to_string(fd).c_str(), 1) : unsetenv(variable.c_str());
  }
}

}  // namespace ddplaunch
