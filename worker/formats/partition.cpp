#include "worker/formats/partition.h"

#include <ATen/ATen.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "common/error.h"

namespace ddplaunch {
namespace {

// A weight that is divided by columns has a short run in each row. One read serves many of them.
constexpr std::int64_t kWindowValues = std::int64_t{1} << 21U;

// The values for each index of the divided dimension, within one index of the earlier dimensions.
std::int64_t inner_values(const Partition& partition) {
  return c10::multiply_integers(at::IntArrayRef(partition.full_shape).slice(partition.dim + 1));
}

std::int64_t full_length(const Partition& partition) {
  return partition.full_shape[static_cast<std::size_t>(partition.dim)];
}

std::int64_t own_length(const Partition& partition) {
  std::int64_t length = 0;
  for (const Partition::Range& range : partition.ranges) length += range.length;
  return length;
}

void read_partition(const StoredTensor& full, const Partition& partition, std::int64_t first,
                    const at::Tensor& flat) {
  if (flat.numel() == 0) return;
  std::int64_t end = 0;
  partition.for_each_run(first + flat.numel() - 1, 1,
                         [&](const Partition::Run& last) { end = last.in_full + 1; });
  // A file that cannot read a range reads the whole tensor for each window.
  const std::int64_t window_values = full.fill_part ? kWindowValues : end;
  at::Tensor window = flat.new_empty({0});
  std::int64_t window_start = 0;
  partition.for_each_run(first, flat.numel(), [&](const Partition::Run& run) {
    const at::Tensor target = flat.narrow(0, run.in_partition - first, run.length);
    if (run.length >= window_values) {
      full.part(run.in_full, run.length).fill(target);
      return;
    }
    if (run.in_full + run.length > window_start + window.numel()) {
      window_start = run.in_full;
      window.resize_({std::min(window_values, end - window_start)});
      full.part(window_start, window.numel()).fill(window);
    }
    target.copy_(window.narrow(0, run.in_full - window_start, run.length));
  });
}

using Partitions = std::map<Partition, StoredTensor>;

void read_joined(const Partitions& partitions, std::int64_t first, const at::Tensor& flat) {
  for (const auto& [partition, stored] : partitions) {
    const std::int64_t from = partition.values_before(first);
    const at::Tensor values =
        flat.new_empty({partition.values_before(first + flat.numel()) - from});
    if (values.numel() == 0) continue;
    stored.part(from, values.numel()).fill(values);
    partition.for_each_run(from, values.numel(), [&](const Partition::Run& run) {
      flat.narrow(0, run.in_full - first, run.length)
          .copy_(values.narrow(0, run.in_partition - from, run.length));
    });
  }
}

bool cover_one_tensor(const Partitions& partitions) {
  const auto& [first, first_values] = *partitions.begin();
  std::uint64_t values = 0;
  if (first.dim >= std::ssize(first.full_shape) ||
      c10::safe_multiplies_u64(first.full_shape, &values) || values == 0 ||
      !std::in_range<std::int64_t>(values)) {
    return false;
  }
  std::vector<Partition::Range> ranges;
  for (const auto& [partition, stored] : partitions) {
    if (partition.full_shape != first.full_shape || partition.dim != first.dim ||
        stored.dtype != first_values.dtype || !std::ranges::is_sorted(partition.ranges)) {
      return false;
    }
    ranges.insert(ranges.end(), partition.ranges.begin(), partition.ranges.end());
  }
  std::ranges::sort(ranges);
  std::int64_t covered = 0;
  for (const auto [start, length] : ranges) {
    if (start != covered || length < 1 || length > full_length(first) - covered) return false;
    covered += length;
  }
  return covered == full_length(first) && std::ranges::all_of(partitions, [](const auto& item) {
           return item.first.shape() == item.second.shape;
         });
}

}  // namespace

Partition Partition::of_rank(std::vector<std::int64_t> full_shape, std::int64_t dim, int rank,
                             int ranks, std::int64_t unit, std::int64_t fused) {
  Partition partition{std::move(full_shape), dim, {}};
  const std::int64_t part_length = full_length(partition) / fused;
  const std::int64_t units = part_length / unit;
  const auto start_of = [&](std::int64_t index) {
    return unit * (index * (units / ranks) + std::min(index, units % ranks));
  };
  for (std::int64_t part = 0; part < fused; ++part) {
    partition.ranges.push_back(
        {part * part_length + start_of(rank), start_of(rank + 1) - start_of(rank)});
  }
  return partition;
}

std::vector<std::int64_t> Partition::shape() const {
  std::vector<std::int64_t> sizes = full_shape;
  sizes[static_cast<std::size_t>(dim)] = own_length(*this);
  return sizes;
}

at::Tensor Partition::take_from(const at::Tensor& full) const {
  std::vector<at::Tensor> parts;
  parts.reserve(ranges.size());
  for (const auto [start, length] : ranges) parts.push_back(full.narrow(dim, start, length));
  return at::cat(parts, dim);
}

void Partition::put_into(const at::Tensor& full, const at::Tensor& values) const {
  std::int64_t done = 0;
  for (const auto [start, length] : ranges) {
    full.narrow(dim, start, length).copy_(values.narrow(dim, done, length));
    done += length;
  }
}

std::int64_t Partition::values_before(std::int64_t in_full) const {
  const std::int64_t inner = inner_values(*this);
  const std::int64_t row = full_length(*this) * inner;
  if (row == 0) return 0;
  std::int64_t count = in_full / row * own_length(*this) * inner;
  for (const auto [start, length] : ranges) {
    count += std::clamp<std::int64_t>(in_full % row - start * inner, 0, length * inner);
  }
  return count;
}

void Partition::for_each_run(std::int64_t first, std::int64_t count,
                             const std::function<void(const Run&)>& visit) const {
  const std::int64_t inner = inner_values(*this);
  const std::int64_t own_row = own_length(*this) * inner;
  if (own_row == 0) return;
  const std::int64_t end = first + count;
  for (std::int64_t row = first / own_row; row * own_row < end; ++row) {
    std::int64_t place = row * own_row;
    for (const auto [start, length] : ranges) {
      const std::int64_t from = std::max(first, place);
      const std::int64_t to = std::min(end, place + length * inner);
      if (from < to) {
        visit({from, (row * full_length(*this) + start) * inner + from - place, to - from});
      }
      place += length * inner;
    }
  }
}

StoredTensor partition_of(const StoredTensor& full, const Partition& partition) {
  if (full.partitions) {
    const auto same = full.partitions->find(partition);
    if (same != full.partitions->end()) return same->second;
  }
  return StoredTensor::from_ranges(full.dtype, partition.shape(),
                                   std::bind_front(read_partition, full, partition));
}

StoredTensor join_partitions(const std::string& key, Partitions partitions) {
  if (!cover_one_tensor(partitions)) {
    throw Error("the partitions of '{}' do not make up one tensor.", key);
  }
  const auto all = std::make_shared<const Partitions>(std::move(partitions));
  StoredTensor full = StoredTensor::from_ranges(
      all->begin()->second.dtype, all->begin()->first.full_shape,
      [all](std::int64_t first, const at::Tensor& flat) { read_joined(*all, first, flat); });
  full.partitions = all;
  return full;
}

}  // namespace ddplaunch
