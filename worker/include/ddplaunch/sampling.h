#pragma once

#include <ddplaunch/detail/export.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

// Which samples of a dataset an epoch has, and how they form batches.
namespace ddplaunch {

// What a sampler may depend on. It is the same on all ranks, and in a resumed run.
struct Epoch {
  std::int64_t number = 0;
  std::size_t dataset_size = 0;
  std::uint64_t seed = 0;         // Differs between epochs.
  std::uint64_t loader_seed = 0;  // The same in all epochs.
};

// An epoch's indices, in order. An index may come any number of times.
struct SampleOrder {
  SampleOrder(std::vector<std::size_t> indices)
      : size(indices.size()),
        index_at([all = std::move(indices)](std::size_t position) { return all[position]; }) {}
  // This form needs no memory. The loader asks for positions below `count`, in any order.
  SampleOrder(std::size_t count, std::function<std::size_t(std::size_t position)> its_index_at)
      : size(count), index_at(std::move(its_index_at)) {}

  std::size_t size;
  std::function<std::size_t(std::size_t position)> index_at;
};

using Sampler = std::function<SampleOrder(const Epoch&)>;

// Draws `count` samples an epoch, each with a probability in proportion to its weight.
DDPLAUNCH_API Sampler weighted_sampler(std::vector<double> weights, std::size_t count,
                                       bool replacement = true);

// For a dataset whose consecutive parts have these sizes, as a ConcatDataset's do. Each part gives
// its weight's share of the `count` samples of an epoch, and repeats none before it has given all.
DDPLAUNCH_API Sampler mixture_sampler(const std::vector<std::size_t>& sizes,
                                      const std::vector<double>& weights, std::size_t count);

// Batches of samples that have similar lengths, and as many of them as the budget allows.
struct TokenBudget {
  // The limit for a global batch's number of samples times its longest length.
  std::int64_t tokens = 0;
  // It must be quick and must not change, because every rank asks it for every sample.
  std::function<std::int64_t(std::size_t index)> length_of{};
  // Rising lengths. If there are any, a sample counts as the first one that it fits in, and the
  // samples of a batch all have the same bucket.
  std::vector<std::int64_t> buckets{};
  // How many consecutive samples of the epoch are sorted by length together.
  std::size_t window = 65536;
};

struct SamplingOptions {
  // If it is empty, each sample comes once. LoaderOptions::shuffle shuffles the sampler's order.
  Sampler sampler{};
  // With this, LoaderOptions::global_batch_size is only an upper limit, and 0 means none.
  std::optional<TokenBudget> token_budget{};
  // LibTorch's random functions draw from a generator of the sample's own while the dataset reads
  // and transforms it. The numbers then depend on neither the rank nor the thread.
  bool generator_per_sample = false;
};

}  // namespace ddplaunch
