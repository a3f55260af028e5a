#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <csignal>
#include <string>
#include <vector>

#include "common/environment.h"

namespace ddplaunch {

// The original values of what the daemon has changed for itself. The ranks get these back.
struct InheritedState {
  sigset_t blocked_signals{};
  rlimit open_files{};
};

struct Spawn {
  std::vector<std::string> command;
  Variables variables;
  int stdout_fd = -1;
  int stderr_fd = -1;
  std::vector<int> inherited_fds{};
  std::vector<int> cpus{};  // Empty for any.
};

// Starts a process that leads a session of its own, and dies if the calling thread does. The caller
// reaps it. Throws std::system_error.
pid_t spawn(const Spawn& what, const InheritedState& inherited);

}  // namespace ddplaunch
