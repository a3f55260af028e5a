#include "worker/data/stream_plan.h"

#include <algorithm>
#include <numeric>
#include <queue>

#include "worker/data/batch_sampler.h"

namespace ddplaunch {
namespace {

// Each partition has a shard open, and one rank may read them all.
constexpr std::size_t kMaxDefaultPartitions = 16;

// In proportion to the steps of an epoch, if all shards have the same length.
double estimate_epoch(const StreamLayout& layout, std::size_t shards) {
  double longest = 0;
  int partition = 0;
  for (const auto& segments : deal_shards(layout, std::vector<std::size_t>(shards))) {
    longest = std::max(longest, static_cast<double>(segments.size()) /
                                    static_cast<double>(layout.rows(partition++)));
  }
  return longest;
}

}  // namespace

std::size_t StreamLayout::first_row(int partition) const {
  return slice_start(batch_size, partition, partitions);
}

std::pair<int, int> StreamLayout::partitions_in(std::size_t first, std::size_t end) const {
  int from = 0;
  while (first_row(from + 1) <= first) ++from;
  int to = from + 1;
  while (first_row(to) < end) ++to;
  return {from, to};
}

int choose_partitions(std::size_t batch_size, std::optional<std::size_t> whole_shards) {
  const auto most = static_cast<int>(
      std::min({batch_size, kMaxDefaultPartitions, whole_shards.value_or(batch_size)}));
  if (!whole_shards) return most;
  // Partitions that end early leave small batches, as 20 shards in 16 partitions would. Fewer
  // partitions make more ranks read the same shard, so they must gain at least a tenth.
  int best = most;
  for (int fewer = most - 1; 2 * fewer >= most; --fewer) {
    if (estimate_epoch({batch_size, fewer}, *whole_shards) <
        0.9 * estimate_epoch({batch_size, best}, *whole_shards)) {
      best = fewer;
    }
  }
  return best;
}

std::vector<std::vector<Segment>> deal_shards(const StreamLayout& layout,
                                              const std::vector<std::size_t>& order) {
  std::vector<std::vector<Segment>> partitions(layout.partitions);
  using Load = std::pair<double, int>;  // Shards for each row, and the partition.
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  for (int partition = 0; partition < layout.partitions; ++partition) {
    lightest.emplace(0, partition);
  }
  for (const std::size_t shard : order) {
    const int partition = lightest.top().second;
    lightest.pop();
    partitions[partition].push_back({.shard = shard});
    lightest.emplace(static_cast<double>(partitions[partition].size()) /
                         static_cast<double>(layout.rows(partition)),
                     partition);
  }
  return partitions;
}

std::vector<std::vector<Segment>> cut_shards(const StreamLayout& layout,
                                             const std::vector<std::size_t>& order,
                                             const std::vector<std::int64_t>& lengths) {
  const auto total =
      static_cast<std::size_t>(std::accumulate(lengths.begin(), lengths.end(), std::int64_t{0}));
  std::vector<std::vector<Segment>> partitions(layout.partitions);
  auto shard = order.begin();
  std::int64_t first = 0;
  for (int partition = 0; partition < layout.partitions; ++partition) {
    const std::size_t row = layout.first_row(partition);
    const std::size_t rows = layout.rows(partition);
    const std::size_t in_last_batch = std::clamp(total % layout.batch_size, row, row + rows) - row;
    auto missing = static_cast<std::int64_t>(total / layout.batch_size * rows + in_last_batch);
    while (missing > 0) {
      const std::int64_t length = lengths[*shard];
      const std::int64_t end = std::min(length, first + missing);
      if (end > first) partitions[partition].push_back({*shard, first, end, end == length});
      missing -= end - first;
      first = end == length ? 0 : end;
      if (end == length) ++shard;
    }
  }
  return partitions;
}

}  // namespace ddplaunch
