#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

// How a stream's shards are divided among its partitions. A partition fills the same rows of every
// global batch. Nothing here depends on the world size, and no later release may change it.
namespace ddplaunch {

// Consecutive samples of one shard.
struct Segment {
  std::size_t shard = 0;
  std::int64_t first = 0;
  std::optional<std::int64_t> end{};  // If the shard's length is known.
  bool ends_shard = true;

  bool operator==(const Segment&) const = default;
};

struct StreamLayout {
  std::size_t batch_size = 1;
  int partitions = 1;
  std::size_t window = 1;  // The samples that a partition shuffles together.

  std::size_t first_row(int partition) const;
  std::size_t rows(int partition) const { return first_row(partition + 1) - first_row(partition); }
  // The partitions that fill any of these rows, as the first and the one after the last.
  std::pair<int, int> partitions_in(std::size_t first, std::size_t end) const;
};

// The default number of partitions. `whole_shards` is the number of shards if they cannot be cut.
int choose_partitions(std::size_t batch_size, std::optional<std::size_t> whole_shards);

// For unknown lengths. Each partition gets whole shards, in proportion to its rows.
std::vector<std::vector<Segment>> deal_shards(const StreamLayout& layout,
                                              const std::vector<std::size_t>& order);

// For known lengths. Each partition gets one range of the shards' samples, so that only the last
// batch is short.
std::vector<std::vector<Segment>> cut_shards(const StreamLayout& layout,
                                             const std::vector<std::size_t>& order,
                                             const std::vector<std::int64_t>& lengths);

}  // namespace ddplaunch
