#pragma once

#include <cstdint>

#include "worker/checkpoint/state.h"
#include "worker/parallel/random_streams.h"

// The generators, which are saved unasked.
namespace ddplaunch {

void collect_random_state(const RandomStreams& random, Entries& shared, Entries& own);
void plan_random_state(RandomStreams& random, std::int64_t step, Restoration& restoration);

}  // namespace ddplaunch
