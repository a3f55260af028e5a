#pragma once

#include <cstdint>
#include <functional>

#include "worker/status/status_reporter.h"

// What this rank has been asked to do at its next step, by a signal or by the launcher.
namespace ddplaunch::requests {

// From now on TERM, INT and HUP ask for a stop, and USR1 for a save. A handler that the trainer has
// set is called as well.
void listen(const StatusReporter& status);

bool stop_is_asked();
// A node wants to join. The job stops for it only if it can save first.
bool regroup_is_asked();
bool save_is_asked();

// A save at `step` will satisfy the requests so far. Call the result, on any thread, when it has.
std::function<void()> begin_to_serve(std::int64_t step);
// The trainer has closed its checkpoints, so the requests so far cannot be met.
void decline();
// The state is saved, so the rank must end normally, whatever signal arrives.
void ignore_from_now_on();

}  // namespace ddplaunch::requests
