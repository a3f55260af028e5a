#pragma once

namespace ddplaunch {

// If the launcher has started this worker as a standby, waits until it is given a rank. The process
// then has the variables and descriptors of one that has just been spawned.
void stand_by_if_asked();

}  // namespace ddplaunch
