#pragma once

#include <cstdint>
#include <functional>

#include "worker/comm/lockstep.h"

// What this rank has been asked to do at its next step, by a signal or by the launcher.
namespace ddplaunch::requests {

// From now on TERM, INT and HUP ask for a stop, and USR1 for a save. A handler that the trainer has
// set is called as well.
void listen(const Lockstep& lockstep);

bool stop_is_asked();
// A stop that is only worth making with a save.
bool regroup_is_asked();
bool save_is_asked();

// A save at `step` is about to meet the requests so far. Any thread calls the result once it has.
std::function<void()> begin_to_serve(std::int64_t step);
// The trainer has closed its checkpoints, so the requests so far cannot be met.
void decline();
// The state is safe, so the rank is to end in order whatever signal comes.
void ignore_from_now_on();

}  // namespace ddplaunch::requests
