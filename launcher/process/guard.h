#pragma once

#include <csignal>
#include <functional>
#include <set>

#include "common/file_descriptor.h"

namespace ddplaunch {

// What the daemon gets from the front process.
struct FrontLink {
  // A byte for each signal that the front gets, with SIGKILL for a second Ctrl-C. It closes if the
  // front dies.
  FileDescriptor signal_socket;
  std::set<int> signals;  // Those that are passed on. They are blocked, with SIGCHLD and SIGPIPE.
  sigset_t ranks_mask;    // The blocked signals as we found them.
};

// Runs `daemon` in a child process and returns its exit code. Each of the two is a subreaper that
// watches the other, so that whichever is killed, the other ends all that the job has started.
// Those of `signals` that are ignored, as under nohup, stay so.
int run_guarded(const std::set<int>& signals, const std::function<int(FrontLink)>& daemon);

}  // namespace ddplaunch
