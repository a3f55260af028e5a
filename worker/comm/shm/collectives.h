#pragma once

#include <c10/core/ScalarType.h>
#include <ddplaunch/options.h>

#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>
#include <vector>

#include "worker/comm/shm/exchange.h"

// Collectives of many arrays at once, which copy straight from and to the arrays' own memory.
// Reductions take arrays of one dtype, and combine in rank order, so all ranks get the same bits.
namespace ddplaunch::shm {

struct Array {
  std::byte* full;
  std::int64_t values;
  c10::ScalarType dtype;
  std::byte* shard = nullptr;  // This rank's, as ShardRange defines it. It may lie inside `full`.
  // The collective leaves out the values of each shard before and after these.
  std::int64_t first_in_shard = 0;
  std::int64_t end_in_shard = std::numeric_limits<std::int64_t>::max();
};
using Arrays = std::vector<Array>;

// Sets each shard to the sum of that range of every rank's full array.
void reduce_scatter(ShmExchange& exchange, std::string_view call, const Arrays& arrays);
// Fills each full array with every rank's shard.
void all_gather(ShmExchange& exchange, std::string_view call, const Arrays& arrays);

// These two work in place on the full arrays.
void all_reduce(ShmExchange& exchange, std::string_view call, const Arrays& arrays, Op op);
void broadcast(ShmExchange& exchange, std::string_view call, const Arrays& arrays, int root);

}  // namespace ddplaunch::shm
