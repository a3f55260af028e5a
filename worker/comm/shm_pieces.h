#pragma once

#include <c10/core/ScalarType.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "worker/comm/shm_exchange.h"

// Collectives of many arrays at once, straight from and to where they lie.
namespace ddplaunch::shm {

inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes > 0 && to != from) std::memcpy(to, from, bytes);  // An empty tensor's pointer is null.
}

struct Array {
  std::byte* whole;
  std::int64_t values;
  std::byte* piece;  // This rank's, as Cut has it. It may lie in `whole`.
};

// Makes each piece the sum of that part of every rank's whole, added in rank order.
void reduce_scatter(const ShmCall& call, const std::vector<Array>& arrays, c10::ScalarType dtype);
// Fills each whole with every rank's piece.
void all_gather(const ShmCall& call, const std::vector<Array>& arrays, c10::ScalarType dtype);
// Both at once, while each stretch is in the cache. It needs no pieces.
void all_reduce(const ShmCall& call, const std::vector<Array>& arrays, c10::ScalarType dtype);

}  // namespace ddplaunch::shm
