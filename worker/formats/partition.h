#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "worker/formats/stored_tensor.h"

namespace ddplaunch {

// What one rank holds of a tensor-parallel weight: some ranges of one dimension, joined in order.
struct Partition {
  struct Range {
    std::int64_t start;
    std::int64_t length;

    auto operator<=>(const Range&) const = default;
  };
  // Values that are neighbours both in the partition and in the full tensor, in row-major order.
  struct Run {
    std::int64_t in_partition;
    std::int64_t in_full;
    std::int64_t length;
  };

  // `dim` has `fused` equal parts, and each is divided in whole units. Lower ranks may get one
  // more.
  static Partition of_rank(std::vector<std::int64_t> full_shape, std::int64_t dim, int rank,
                           int ranks, std::int64_t unit = 1, std::int64_t fused = 1);

  std::vector<std::int64_t> shape() const;
  // The result is a copy.
  at::Tensor take_from(const at::Tensor& full) const;
  void put_into(const at::Tensor& full, const at::Tensor& values) const;
  // How many of the partition's values come before this index of the full tensor.
  std::int64_t values_before(std::int64_t in_full) const;
  // Visits the values [first, first + count) of the partition, in order.
  void for_each_run(std::int64_t first, std::int64_t count,
                    const std::function<void(const Run&)>& visit) const;

  auto operator<=>(const Partition&) const = default;

  std::vector<std::int64_t> full_shape;
  std::int64_t dim = 0;
  std::vector<Range> ranges;  // Ascending.
};

// Reads only the partition's values, in chunks.
StoredTensor partition_of(const StoredTensor& full, const Partition& partition);

// The full tensor. Throws Error, with `key`, unless the partitions cover it exactly.
StoredTensor join_partitions(const std::string& key, std::map<Partition, StoredTensor> partitions);

}  // namespace ddplaunch
