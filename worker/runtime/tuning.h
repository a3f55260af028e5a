#pragma once

#include "common/environment.h"

namespace ddplaunch {

// Sets the allocator, the thread count, the limit of open files, signals and stdout up for
// training, except where the user's variables have. Call it before any tensor or thread exists.
void tune_process(const RankInfo& info, const Variables& environment);

}  // namespace ddplaunch
