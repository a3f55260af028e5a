#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>

#include "worker/formats/partition.h"

// How a checkpoint stores a tensor that is divided among the ranks.
namespace ddplaunch {

// The key of the shard of `key` that starts at value `first`, in row-major order.
std::string key_of_shard(const std::string& key, at::IntArrayRef shape, std::int64_t first);

// The key of one partition of `key`. That may in turn be stored as shards.
std::string key_of_partition(const std::string& key, const Partition& partition);

// Replaces each tensor's shards and partitions with the full tensor. Throws Error unless they cover
// it exactly.
void join_shards(StoredTensors& tensors);

}  // namespace ddplaunch
