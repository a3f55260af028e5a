#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace ddplaunch {

// How a dataset is cut into global batches.
struct Batching {
  std::size_t samples = 0;
  std::size_t global_batch_size = 1;
  bool drop_last = false;
  std::optional<std::uint64_t> shuffle_seed;

  // Of an epoch whose first `skipped` samples have been used.
  std::size_t steps_per_epoch(std::size_t skipped = 0) const;
};

// Where a rank's slice of a batch starts. Slices differ by at most one sample, and lower ranks get
// the larger ones.
std::size_t slice_start(std::size_t batch_size, int rank, int world_size);

// Which samples each rank gets at each step of one epoch. The global batches do not depend on the
// world size, the platform or any generator that the trainer uses.
class SampleOrder {
 public:
  // Step 0 starts after the first `skipped` samples.
  SampleOrder(const Batching& batching, std::int64_t epoch, std::size_t skipped = 0);

  std::span<const std::size_t> slice(std::size_t step, int rank, int world_size) const;

 private:
  std::size_t global_batch_size_;
  std::size_t skipped_;
  std::vector<std::size_t> order_;
};

}  // namespace ddplaunch
