#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "worker/sharding/block_traffic.h"

namespace ddplaunch {

// Collective. Runs `forward`, which returns where its outputs are, with the block open. It puts a
// node on each side of the block's graph: one that opens it again, and one that reduces.
void run_block(BlockTraffic& traffic, const BlockTraffic::Block& block,
               const std::function<std::vector<at::Tensor*>()>& forward);

}  // namespace ddplaunch
