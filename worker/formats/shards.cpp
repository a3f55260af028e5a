#include "worker/formats/shards.h"

#include <ATen/ATen.h>
#include <c10/util/safe_numerics.h>
#include <fmt/ranges.h>

#include <charconv>
#include <memory>
#include <ranges>

#include "common/error.h"

namespace ddplaunch {
namespace {

constexpr std::string_view kShardPrefix = "ddplaunch/piece/";
constexpr std::string_view kPartitionPrefix = "ddplaunch/partition/";

struct ShardedTensor {
  std::vector<std::int64_t> shape;
  std::map<std::int64_t, StoredTensor> shards;  // By the index of their first value.

  void fill_part(std::int64_t first, const at::Tensor& flat) const {
    for (const auto& [start, shard] : shards) {
      const std::int64_t from = std::max(first, start);
      const std::int64_t to = std::min(first + flat.numel(), start + shard.shape[0]);
      if (from < to) {
        shard.part(from - start, to - from).fill(flat.narrow(0, from - first, to - from));
      }
    }
  }

  bool is_complete() const {
    std::int64_t values = 0;
    for (const auto& [start, shard] : shards) {
      if (start != values || shard.shape.size() != 1) return false;
      if (shard.dtype != shards.begin()->second.dtype) return false;
      values += shard.shape[0];
    }
    std::uint64_t expected = 0;
    return !c10::safe_multiplies_u64(shape, &expected) && std::cmp_equal(values, expected);
  }
};

// Takes the numbers before the next slash off `rest`.
std::vector<std::int64_t> take_numbers(std::string_view& rest, const std::string& key) {
  const std::size_t slash = rest.find('/');
  std::vector<std::int64_t> numbers;
  for (const auto word : rest.substr(0, slash) | std::views::split('x')) {
    const auto [end, error] =
        std::from_chars(word.data(), word.data() + word.size(), numbers.emplace_back());
    if (error != std::errc() || end != word.data() + word.size() || numbers.back() < 0) {
      throw Error("'{}' is no key of a shard.", key);
    }
  }
  rest.remove_prefix(slash == std::string_view::npos ? rest.size() : slash + 1);
  return numbers;
}

void join_all_partitions(StoredTensors& tensors) {
  std::map<std::string, std::map<Partition, StoredTensor>> full_tensors;
  for (auto item = tensors.lower_bound(std::string(kPartitionPrefix));
       item != tensors.end() && item->first.starts_with(kPartitionPrefix);
       item = tensors.erase(item)) {
    std::string_view rest = std::string_view(item->first).substr(kPartitionPrefix.size());
    Partition partition{take_numbers(rest, item->first), 0, {}};
    const auto dim = take_numbers(rest, item->first);
    const auto numbers = take_numbers(rest, item->first);
    for (std::size_t index = 1; index < numbers.size(); index += 2) {
      partition.ranges.push_back({numbers[index - 1], numbers[index]});
    }
    partition.dim = dim.empty() ? 0 : dim[0];
    if (dim.size() != 1 || numbers.size() % 2 != 0 || tensors.contains(std::string(rest)) ||
        !full_tensors[std::string(rest)].emplace(partition, item->second).second) {
      throw Error("'{}' does not go with the other partitions.", item->first);
    }
  }
  for (auto& [key, found] : full_tensors) tensors[key] = join_partitions(key, std::move(found));
}

}  // namespace

std::string key_of_partition(const std::string& key, const Partition& partition) {
  std::vector<std::int64_t> numbers;
  for (const auto [start, length] : partition.ranges) {
    numbers.insert(numbers.end(), {start, length});
  }
  return fmt::format("{}{}/{}/{}/{}", kPartitionPrefix, fmt::join(partition.full_shape, "x"),
                     partition.dim, fmt::join(numbers, "x"), key);
}

std::string key_of_shard(const std::string& key, at::IntArrayRef shape, std::int64_t first) {
  return fmt::format("{}{}/{}/{}", kShardPrefix, fmt::join(shape, "x"), first, key);
}

void join_shards(StoredTensors& tensors) {
  std::map<std::string, ShardedTensor> full_tensors;
  for (auto item = tensors.lower_bound(std::string(kShardPrefix));
       item != tensors.end() && item->first.starts_with(kShardPrefix); item = tensors.erase(item)) {
    std::string_view rest = std::string_view(item->first).substr(kShardPrefix.size());
    const auto shape = take_numbers(rest, item->first);
    const auto first = take_numbers(rest, item->first);
    ShardedTensor& full = full_tensors.try_emplace(std::string(rest), shape).first->second;
    if (first.size() != 1 || full.shape != shape ||
        !full.shards.emplace(first[0], item->second).second) {
      throw Error("'{}' does not go with the other shards.", item->first);
    }
  }
  for (auto& [key, found] : full_tensors) {
    if (!found.is_complete() || tensors.contains(key)) {
      throw Error("the shards of '{}' do not make up one tensor.", key);
    }
    const auto full = std::make_shared<const ShardedTensor>(std::move(found));
    tensors[key] = StoredTensor::from_ranges(full->shards.begin()->second.dtype, full->shape,
                                             std::bind_front(&ShardedTensor::fill_part, full));
  }
  join_all_partitions(tensors);
}

}  // namespace ddplaunch
