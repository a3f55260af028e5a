#pragma once

#include <algorithm>
#include <cstdint>

namespace ddplaunch {

// One rank's piece of a tensor, whose values are counted in row-major order. All pieces have one
// length, as NCCL needs, so the last ones may be short or empty.
struct Cut {
  Cut(std::int64_t values, int rank, int ranks)
      : length((values + ranks - 1) / ranks),
        first(std::min(values, length * rank)),
        count(std::min(length, values - first)) {}

  std::int64_t length;  // With the padding.
  std::int64_t first;
  std::int64_t count;
};

}  // namespace ddplaunch
