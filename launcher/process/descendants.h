#pragma once

#include <sys/types.h>

#include <chrono>
#include <set>

// A subreaper inherits every orphan below it, so killing its children until none is left reaches
// all its descendants. No other process is signalled: a child's pid is not reused until we reap it.
namespace ddplaunch {

void become_subreaper();

std::set<pid_t> own_children();

// Gives all descendants `grace` to exit, then kills them, except `spared` and their descendants.
// Gives up on any that survives SIGKILL for some seconds. SIGCHLD must be blocked.
void end_descendants(std::chrono::milliseconds grace, const std::set<pid_t>& spared = {});

}  // namespace ddplaunch
