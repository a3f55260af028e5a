#include "worker/data/epoch_order.h"

#include <algorithm>
#include <utility>

#include "common/error.h"
#include "common/random.h"
#include "worker/data/permutation.h"

namespace ddplaunch {
namespace {

constexpr std::size_t kPositionsInDigest = 1024;

std::size_t count_fixed_batches(std::size_t samples, const Batching& batching) {
  const bool has_short_batch = !batching.drop_last && samples % batching.global_batch_size != 0;
  return samples / batching.global_batch_size + (has_short_batch ? 1 : 0);
}

SampleOrder shuffled_order(std::size_t size, std::uint64_t seed, bool always_uses_table) {
  if (size <= kMaxShuffleTable || always_uses_table) return shuffled_indices(size, seed);
  return {size, Permutation(size, seed)};
}

SampleOrder order_of(const Batching& batching, std::int64_t epoch, std::uint64_t seed) {
  const Sampler& sampler = batching.sampling.sampler;
  if (!sampler) {
    return batching.shuffle ? shuffled_order(batching.samples, seed, batching.always_uses_table)
                            : SampleOrder(batching.samples, std::identity());
  }
  SampleOrder chosen = sampler({.number = epoch,
                                .dataset_size = batching.samples,
                                .seed = hash_pair(seed, 0),
                                .loader_seed = batching.seed});
  if (count_fixed_batches(chosen.size, batching) == 0) {
    throw Error(kExitUsage,
                "the sampler gives {} samples for epoch {}, which leaves no steps. Let it give {}.",
                chosen.size, epoch, batching.drop_last ? "a full batch" : "at least one");
  }
  if (!batching.shuffle) return chosen;
  return {chosen.size, [shuffle = shuffled_order(chosen.size, seed, /*always_uses_table=*/false),
                        index_at = std::move(chosen.index_at)](std::size_t position) {
            return index_at(shuffle.index_at(position));
          }};
}

}  // namespace

std::size_t count_steps(const Batching& batching, std::int64_t epoch) {
  return batching.sampling.sampler || batching.sampling.token_budget
             ? EpochOrder(batching, epoch).steps()
             : count_fixed_batches(batching.samples, batching);
}

EpochOrder::EpochOrder(const Batching& batching, std::int64_t epoch)
    : batching_(batching),
      seed_(derive_seed(batching.seed, static_cast<std::uint64_t>(epoch))),
      order_(order_of(batching, epoch, seed_)) {}

std::size_t EpochOrder::sampled_at(std::size_t position) const {
  const std::size_t index = order_.index_at(position);
  if (index < batching_.samples) return index;
  throw Error(kExitUsage,
              "the sampler gives the index {}, but the dataset has {} samples. Keep its indices "
              "below Epoch::dataset_size.",
              index, batching_.samples);
}

TokenBatches EpochOrder::batches_of(std::size_t window, const TokenBudget& budget) const {
  const std::size_t first = window * budget.window;
  std::vector<std::size_t> indices(std::min(budget.window, size() - first));
  for (std::size_t row = 0; row < indices.size(); ++row) indices[row] = sampled_at(first + row);
  return batch_by_tokens(indices, budget, batching_.global_batch_size,
                         hash_pair(seed_, window + 1));
}

const TokenBatches& EpochOrder::load(std::size_t window, const TokenBudget& budget) {
  if (loaded_window_ != window) loaded_ = batches_of(window, budget);
  loaded_window_ = window;
  return loaded_;
}

std::size_t EpochOrder::index_at(std::size_t position) {
  const auto& budget = batching_.sampling.token_budget;
  if (!budget) return sampled_at(position);
  return load(position / budget->window, *budget).indices[position % budget->window];
}

std::size_t EpochOrder::batch_size_at(std::size_t position) {
  if (position >= size()) return 0;
  if (const auto& budget = batching_.sampling.token_budget) {
    const std::size_t row = position % budget->window;
    return *std::ranges::upper_bound(load(position / budget->window, *budget).ends, row) - row;
  }
  const std::size_t batch_size = std::min(batching_.global_batch_size, size() - position);
  return batching_.drop_last && batch_size < batching_.global_batch_size ? 0 : batch_size;
}

std::size_t EpochOrder::steps() {
  const auto& budget = batching_.sampling.token_budget;
  if (!budget) return count_fixed_batches(size(), batching_);
  if (!steps_) {
    std::size_t steps = 0;
    for (std::size_t window = 0; window <= (size() - 1) / budget->window; ++window) {
      steps += batches_of(window, *budget).ends.size();
    }
    steps_ = steps;
  }
  return *steps_;
}

std::uint64_t EpochOrder::digest() {
  std::uint64_t digest = size();
  const std::size_t positions = std::min(size(), kPositionsInDigest);
  for (std::size_t count = 0; count < positions; ++count) {
    digest = hash_pair(digest, index_at(count));
    digest = hash_pair(digest, sampled_at(size() - 1 - count * (size() / positions)));
  }
  return digest;
}

}  // namespace ddplaunch
