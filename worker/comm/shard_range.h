#pragma once

#include <algorithm>
#include <cstdint>

namespace ddplaunch {

// The values of a tensor that make up one rank's shard, counted in row-major order. NCCL needs
// shards of equal length, so the last ranks' shards may be short or empty, and are then padded.
struct ShardRange {
  ShardRange(std::int64_t values, int rank, int ranks)
      : padded_count((values + ranks - 1) / ranks),
        first(std::min(values, padded_count * rank)),
        count(std::min(padded_count, values - first)) {}

  std::int64_t padded_count;
  std::int64_t first;
  std::int64_t count;
};

}  // namespace ddplaunch
