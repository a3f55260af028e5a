#pragma once

#include <ddplaunch/sampling.h>

#include <cstddef>
#include <cstdint>
#include <optional>

#include "worker/data/token_batches.h"

namespace ddplaunch {

// Up to this many samples, a shuffle uses a table of 8 bytes a sample.
inline constexpr std::size_t kMaxShuffleTable = std::size_t{1} << 20U;

// How a dataset is cut into global batches.
struct Batching {
  std::size_t samples = 0;
  std::size_t global_batch_size = 1;  // With a token budget, the upper limit.
  bool drop_last = false;
  bool shuffle = false;
  std::uint64_t seed = 0;
  bool dummy_batches = false;
  // Release 0.3 has used a table at any size, and a run that it has started keeps its order.
  bool always_uses_table = false;
  SamplingOptions sampling{};
};

// The steps in an epoch. Without a sampler and a token budget, this is quick at any size.
std::size_t count_steps(const Batching& batching, std::int64_t epoch);

// The samples of one epoch and where its batches end. They do not depend on the world size, the
// platform or any generator that the trainer uses. Use it from one thread.
class EpochOrder {
 public:
  EpochOrder(const Batching& batching, std::int64_t epoch);

  const Batching& batching() const { return batching_; }
  // With the samples that drop_last leaves out.
  std::size_t size() const { return order_.size; }
  std::size_t index_at(std::size_t position);
  // Of the batch that starts at `position`. 0 if the epoch ends there.
  std::size_t batch_size_at(std::size_t position);
  std::size_t steps();
  // Of the size and of some of the positions, so that it is quick.
  std::uint64_t digest();

 private:
  std::size_t sampled_at(std::size_t position) const;
  TokenBatches batches_of(std::size_t window, const TokenBudget& budget) const;
  const TokenBatches& load(std::size_t window, const TokenBudget& budget);

  Batching batching_;
  std::uint64_t seed_;
  SampleOrder order_;
  std::optional<std::size_t> loaded_window_;
  TokenBatches loaded_;
  std::optional<std::size_t> steps_;
};

}  // namespace ddplaunch
