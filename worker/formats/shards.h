#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>

#include "worker/formats/stored_tensor.h"

// How a checkpoint stores a tensor that is sharded over the ranks.
namespace ddplaunch {

// The key of the shard of `key` that starts at value `first`, in row-major order.
std::string key_of_shard(const std::string& key, at::IntArrayRef shape, std::int64_t first);

// Replaces each tensor's shards with the full tensor. Throws Error unless they cover it exactly.
void join_shards(StoredTensors& tensors);

}  // namespace ddplaunch
