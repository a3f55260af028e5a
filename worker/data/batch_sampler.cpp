#include "worker/data/batch_sampler.h"

#include <algorithm>

namespace ddplaunch {

std::size_t slice_start(std::size_t batch_size, int rank, int world_size) {
  const auto before = static_cast<std::size_t>(rank);
  const auto ranks = static_cast<std::size_t>(world_size);
  return before * (batch_size / ranks) + std::min(before, batch_size % ranks);
}

std::size_t dummy_batch_size(std::size_t global_batch_size, int world_size) {
  return std::clamp<std::size_t>(global_batch_size / static_cast<std::size_t>(world_size), 1, 2);
}

std::optional<BatchIndices> BatchSampler::next() {
  const std::size_t size = order_.batch_size_at(done_);
  if (size == 0) return std::nullopt;
  const Batching& batching = order_.batching();
  const std::size_t dropped =
      batching.drop_last ? (order_.size() - done_) % batching.global_batch_size : 0;

  const std::size_t least = dummy_batch_size(batching.global_batch_size, world_size_);
  const auto ranks = static_cast<std::size_t>(world_size_);
  const int sharing = batching.dummy_batches
                          ? static_cast<int>(std::clamp<std::size_t>(size / least, 1, ranks))
                          : world_size_;
  const bool is_dummy = rank_ >= sharing;
  const std::size_t start = is_dummy ? 0 : slice_start(size, rank_, sharing);
  const std::size_t end = is_dummy ? std::min(least, size) : slice_start(size, rank_ + 1, sharing);
  std::vector<std::size_t> own(end - start);
  for (std::size_t row = start; row < end; ++row) own[row - start] = order_.index_at(done_ + row);

  const std::size_t own_position = done_ + start;
  done_ += size;
  return BatchIndices{
      .own = std::move(own),
      .own_position = own_position,
      .global_size = size,
      .samples_done = done_,
      .epoch_done = static_cast<double>(done_) / static_cast<double>(order_.size() - dropped),
      .is_dummy = is_dummy};
}

}  // namespace ddplaunch
