#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "worker/data/epoch_order.h"

namespace ddplaunch {

// Where a rank's slice of a batch starts. Slices differ by at most one sample, and lower ranks get
// the larger ones.
std::size_t slice_start(std::size_t batch_size, int rank, int world_size);

// BatchNorm needs two samples. A model whose full batches give it one sample does not need two.
std::size_t dummy_batch_size(std::size_t global_batch_size, int world_size);

// One step's batch, before it is read.
struct BatchIndices {
  std::vector<std::size_t> own;  // This rank's slice.
  std::size_t own_position = 0;  // Of the slice's first sample, in the epoch.
  std::size_t global_size = 0;
  std::size_t samples_done = 0;  // In the epoch, this batch included. A checkpoint resumes there.
  double epoch_done = 0;         // The same, from 0 to 1.
  bool is_dummy = false;         // `own` repeats samples of rank 0's.
};

// Goes through a rank's slices of one epoch, starting after the first `skipped` samples.
class BatchSampler {
 public:
  BatchSampler(EpochOrder& order, std::size_t skipped, int rank, int world_size)
      : order_(order), done_(skipped), rank_(rank), world_size_(world_size) {}

  // Nothing at the end of the epoch.
  std::optional<BatchIndices> next();

 private:
  EpochOrder& order_;
  std::size_t done_;
  int rank_;
  int world_size_;
};

}  // namespace ddplaunch
