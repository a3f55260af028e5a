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
  bool dummy_batches = false;

  // The steps that remain in an epoch after its first `skipped` samples.
  std::size_t steps_per_epoch(std::size_t skipped = 0) const;
};

// Where a rank's slice of a batch starts. Slices differ by at most one sample, and lower ranks get
// the larger ones.
std::size_t slice_start(std::size_t batch_size, int rank, int world_size);

// One step's batch, before it is read.
struct BatchIndices {
  std::span<const std::size_t> own;  // This rank's slice.
  std::size_t global_size;
  std::size_t samples_done;  // In the epoch, this batch included. A checkpoint resumes there.
  double epoch_done;         // The same, from 0 to 1.
  bool is_dummy = false;     // `own` repeats samples of rank 0's.
};

// Goes through the batches of one epoch, starting after the first `skipped` samples. The global
// batches do not depend on the world size, the platform or any generator that the trainer uses.
class BatchSampler {
 public:
  BatchSampler(const Batching& batching, std::int64_t epoch, std::size_t skipped, int rank,
               int world_size);

  // Nothing at the end of the epoch. The result is valid while the sampler lives.
  std::optional<BatchIndices> next();

 private:
  std::vector<std::size_t> order_;
  std::size_t global_batch_size_;
  std::size_t done_;
  std::size_t end_;
  int rank_;
  int world_size_;
  bool dummy_batches_;
};

}  // namespace ddplaunch
