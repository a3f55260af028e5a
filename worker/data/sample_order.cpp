#include "worker/data/sample_order.h"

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

SampleOrder::SampleOrder(const Batching& batching, std::int64_t epoch, std::size_t skipped)
    : global_batch_size_(batching.global_batch_size), skipped_(skipped), order_(batching.samples) {
  std::iota(order_.begin(), order_.end(), std::size_t{0});
  if (!batching.shuffle_seed) return;
  // std::shuffle's result is up to the standard library, and every node must get the same one.
  std::mt19937_64 random(derive_seed(*batching.shuffle_seed, static_cast<std::uint64_t>(epoch)));
  for (std::size_t unplaced = order_.size(); unplaced > 1; --unplaced) {
    std::swap(order_[unplaced - 1], order_[random() % unplaced]);
  }
}

std::span<const std::size_t> SampleOrder::slice(std::size_t step, int rank, int world_size) const {
  const auto rest = std::span(order_).subspan(skipped_ + step * global_batch_size_);
  const std::size_t batch_size = std::min(global_batch_size_, rest.size());
  const std::size_t start = slice_start(batch_size, rank, world_size);
  return rest.subspan(start, slice_start(batch_size, rank + 1, world_size) - start);
}

}  // namespace ddplaunch
