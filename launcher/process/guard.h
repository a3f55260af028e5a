#pragma once

#include <csignal>
#include <functional>
#include <set>

#include "common/file_descriptor.h"

namespace ddplaunch {

// What the daemon gets from its parent, the front process, which is the one that the user started.
struct FrontLink {
  // Carries one byte for each signal that the front gets, with SIGKILL for a second Ctrl-C. The
  // socket closes if the front dies.
  FileDescriptor signal_socket;
  std::set<int> signals;  // The forwarded signals. Blocked, like SIGCHLD and SIGPIPE.
  sigset_t ranks_mask;    // The original signal mask, which the ranks get back.
};

// Runs `daemon` in a child process and returns its exit code. Both processes are subreapers and
// watch each other: if one is killed, the other ends all processes of the job. Any of `signals`
// that is ignored, as under nohup, stays ignored.
int run_guarded(const std::set<int>& signals, const std::function<int(FrontLink)>& daemon);

}  // namespace ddplaunch
