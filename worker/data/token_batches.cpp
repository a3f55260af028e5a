#include "worker/data/token_batches.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <span>

#include "common/error.h"
#include "worker/data/permutation.h"

namespace ddplaunch {
namespace {

struct SizedSample {
  std::int64_t padded_length;
  std::size_t index;
};

std::int64_t padded_length_of(std::size_t index, const TokenBudget& budget) {
  const std::int64_t length = budget.length_of(index);
  const std::int64_t longest = budget.buckets.empty() ? budget.tokens : budget.buckets.back();
  if (length < 0 || length > longest) {
    throw Error(kExitUsage,
                "sample {} has a length of {}, but the token budget takes 0 to {}. Cut the sample "
                "in the dataset, or raise the {}.",
                index, length, longest, budget.buckets.empty() ? "budget" : "last bucket");
  }
  return budget.buckets.empty() ? std::max<std::int64_t>(length, 1)
                                : *std::ranges::lower_bound(budget.buckets, length);
}

}  // namespace

void require_valid(const TokenBudget& budget) {
  if (budget.tokens < 1 || !budget.length_of || budget.window < 1) {
    throw Error(kExitUsage,
                "the token budget has {} tokens, a window of {} and {} length_of. It needs all "
                "three, and both numbers must be at least 1.",
                budget.tokens, budget.window, budget.length_of ? "a" : "no");
  }
  const auto& buckets = budget.buckets;
  if (buckets.empty()) return;
  if (!std::ranges::is_sorted(buckets) || buckets.front() < 1 || buckets.back() > budget.tokens) {
    throw Error(kExitUsage,
                "the token budget's buckets are {}. They must rise, from 1 to its {} tokens.",
                buckets, budget.tokens);
  }
}

TokenBatches batch_by_tokens(const std::vector<std::size_t>& indices, const TokenBudget& budget,
                             std::size_t max_samples, std::uint64_t seed) {
  std::vector<SizedSample> samples;
  samples.reserve(indices.size());
  for (const std::size_t index : indices) {
    samples.push_back({padded_length_of(index, budget), index});
  }
  std::ranges::stable_sort(samples, std::greater(), &SizedSample::padded_length);

  std::vector<std::span<const SizedSample>> batches;
  for (std::span<const SizedSample> rest = samples; !rest.empty();) {
    const std::int64_t longest = rest.front().padded_length;
    auto batch = rest.first(
        std::min({static_cast<std::size_t>(budget.tokens / longest), max_samples, rest.size()}));
    if (!budget.buckets.empty()) {
      batch = {batch.begin(), std::ranges::upper_bound(batch, longest, std::greater(),
                                                       &SizedSample::padded_length)};
    }
    batches.push_back(batch);
    rest = rest.subspan(batch.size());
  }

  TokenBatches result;
  for (const std::size_t chosen : shuffled_indices(batches.size(), seed)) {
    for (const SizedSample& sample : batches[chosen]) result.indices.push_back(sample.index);
    result.ends.push_back(result.indices.size());
  }
  return result;
}

}  // namespace ddplaunch
