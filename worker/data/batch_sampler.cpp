#include "worker/data/batch_sampler.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "common/random.h"

namespace ddplaunch {

std::size_t Batching::steps_per_epoch(std::size_t skipped) const {
  const std::size_t left = samples - skipped;
  const bool has_short_batch = !drop_last && left % global_batch_size != 0;
  return left / global_batch_size + (has_short_batch ? 1 : 0);
}

std::size_t slice_start(std::size_t batch_size, int rank, int world_size) {
  const auto before = static_cast<std::size_t>(rank);
  const auto ranks = static_cast<std::size_t>(world_size);
  return before * (batch_size / ranks) + std::min(before, batch_size % ranks);
}

BatchSampler::BatchSampler(const Batching& batching, std::int64_t epoch, std::size_t skipped,
                           int rank, int world_size)
    : order_(batching.samples),
      global_batch_size_(batching.global_batch_size),
      done_(skipped),
      end_(std::min(batching.samples,
                    skipped + batching.steps_per_epoch(skipped) * global_batch_size_)),
      rank_(rank),
      world_size_(world_size),
      dummy_batches_(batching.dummy_batches) {
  std::iota(order_.begin(), order_.end(), std::size_t{0});
  if (!batching.shuffle_seed) return;
  // std::shuffle's result depends on the standard library, but all nodes must get the same order.
  std::mt19937_64 random(derive_seed(*batching.shuffle_seed, static_cast<std::uint64_t>(epoch)));
  for (std::size_t unplaced = order_.size(); unplaced > 1; --unplaced) {
    std::swap(order_[unplaced - 1], order_[random() % unplaced]);
  }
}

std::optional<BatchIndices> BatchSampler::next() {
  if (done_ >= end_) return std::nullopt;
  const std::size_t size = std::min(global_batch_size_, end_ - done_);
  const auto batch = std::span(order_).subspan(done_, size);
  done_ += size;
  BatchIndices indices{{}, size, done_, static_cast<double>(done_) / static_cast<double>(end_)};

  // BatchNorm needs two samples. A model whose full batches give it one sample does not need two.
  const auto ranks = static_cast<std::size_t>(world_size_);
  const std::size_t least = std::clamp<std::size_t>(global_batch_size_ / ranks, 1, 2);
  const int sharing = dummy_batches_
                          ? static_cast<int>(std::clamp<std::size_t>(size / least, 1, ranks))
                          : world_size_;
  indices.is_dummy = rank_ >= sharing;
  if (indices.is_dummy) {
    indices.own = batch.first(std::min(least, size));
  } else {
    const std::size_t start = slice_start(size, rank_, sharing);
    indices.own = batch.subspan(start, slice_start(size, rank_ + 1, sharing) - start);
  }
  return indices;
}

}  // namespace ddplaunch
