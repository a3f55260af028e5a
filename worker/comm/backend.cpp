#include "worker/comm/backend.h"

#include <ATen/ATen.h>

#include <array>
#include <bit>

#include "worker/comm/shard_range.h"
#include "worker/compat/c10d.h"

namespace ddplaunch {
namespace {

// A coalesced broadcast adds about twice this to a device's peak memory.
constexpr std::size_t kBroadcastBufferBytes = std::size_t{1} << 20U;

at::Tensor padded_to(const at::Tensor& flat, std::int64_t length) {
  return flat.numel() == length ? flat : at::constant_pad_nd(flat, {0, length - flat.numel()});
}

at::Tensor concatenate(const Tensors& tensors, std::int64_t dim) {
  return tensors.size() == 1 ? tensors[0] : at::cat(tensors, dim);
}

// `packed` has one row for each rank, which holds that rank's padded shard of each tensor.
void unpack(const at::Tensor& packed, const std::vector<std::int64_t>& lengths,
            const Tensors& full_tensors) {
  Tensors tables;
  for (std::size_t index = 0; index < full_tensors.size(); ++index) {
    const std::array shape{packed.size(0), lengths[index]};
    const bool is_even = full_tensors[index].numel() == shape[0] * shape[1];
    tables.push_back(is_even ? full_tensors[index].view(shape) : packed.new_empty(shape));
  }
  at::split_with_sizes_copy_out(tables, packed, lengths, 1);
  for (std::size_t index = 0; index < full_tensors.size(); ++index) {
    const std::int64_t size = full_tensors[index].numel();
    if (tables[index].numel() == size) continue;
    full_tensors[index].view(-1).copy_(tables[index].view(-1).narrow(0, 0, size));
  }
}

}  // namespace

at::Tensor real_values(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

void Backend::barrier(const std::string& /*call*/) {
  c10d::BarrierOptions options;
  options.device = c10::kCPU;
  group_->barrier(options)->wait();
}

void Backend::broadcast(const std::string& /*call*/, const at::Tensor& bytes, int root) {
  Tensors tensors{bytes};
  c10d::BroadcastOptions options;
  options.rootRank = root;
  group_->broadcast(tensors, options)->wait();
}

void Backend::broadcast_coalesced(const std::string& /*call*/, const Tensors& tensors) {
  c10d::broadcast_coalesced(group_, tensors, kBroadcastBufferBytes);
}

// Recursive doubling, which takes log N exchanges between pairs. Gloo's ring takes 2N, on another
// thread, and every backward waits for one of these calls before it can start.
void Backend::all_reduce_integers(const std::string& /*call*/, const at::Tensor& values, Op op) {
  constexpr int kTag = 0;
  if (values.numel() == 0) return;
  Tensors own{values};
  Tensors theirs{at::empty_like(values)};
  const auto combine = [&] {
    if (op == Op::kSum) values.add_(theirs[0]);
    if (op == Op::kMin) values.clamp_max_(theirs[0]);
    if (op == Op::kMax) values.clamp_min_(theirs[0]);
  };
  // Each rank above the largest power of two lets a lower rank act for it.
  const auto paired = static_cast<int>(std::bit_floor(static_cast<unsigned>(size())));
  if (rank() >= paired) {
    group_->send(own, rank() - paired, kTag)->wait();
    group_->recv(own, rank() - paired, kTag)->wait();
    return;
  }
  const bool acts_for_another = rank() + paired < size();
  if (acts_for_another) {
    group_->recv(theirs, rank() + paired, kTag)->wait();
    combine();
  }
  for (int distance = 1; distance < paired; distance *= 2) {
    const int partner = rank() / distance % 2 == 0 ? rank() + distance : rank() - distance;
    const auto received = group_->recv(theirs, partner, kTag);
    group_->send(own, partner, kTag)->wait();
    received->wait();
    combine();
  }
  if (acts_for_another) group_->send(own, rank() + paired, kTag)->wait();
}

PendingReduction Backend::start_all_reduce(const std::string& /*call*/, const Tensors& tensors,
                                           Op op) {
  std::vector<std::int64_t> sizes;
  sizes.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) sizes.push_back(tensor.numel());
  const at::Tensor packed = concatenate(tensors, 0);
  Tensors sent{real_values(packed)};
  c10d::AllreduceOptions options;
  if (op == Op::kMin) options.reduceOp = c10d::ReduceOp::MIN;
  if (op == Op::kMax) options.reduceOp = c10d::ReduceOp::MAX;
  return [work = group_->allreduce(sent, options), packed, sizes] {
    work->wait();
    return packed.split_with_sizes(sizes);
  };
}

PendingReduction Backend::start_reduce_scatter(const std::string& /*call*/,
                                               const Tensors& full_tensors) {
  std::vector<ShardRange> ranges;
  Tensors tables;  // Each has one row for each rank.
  for (const at::Tensor& full : full_tensors) {
    const std::int64_t length = ranges.emplace_back(full.numel(), rank(), size()).padded_count;
    tables.push_back(padded_to(full.view(-1), length * size()).view({size(), length}));
  }
  const at::Tensor packed = concatenate(tables, 1);
  const at::Tensor sums = at::empty({packed.size(1)}, packed.options());
  auto work =
      reduce_scatter_flat(*group_, real_values(sums).view(-1), real_values(packed).view(-1));
  return [work = std::move(work), ranges, packed, sums] {
    work->wait();
    Tensors shards;
    std::int64_t start = 0;
    for (const ShardRange& range : ranges) {
      // Views would share one version, and zero_grad() refuses them.
      shards.push_back(sums.narrow(0, start, range.count).variable_data());
      start += range.padded_count;
    }
    return shards;
  };
}

PendingAllGather Backend::start_all_gather(const std::string& /*call*/, const Tensors& shards,
                                           const std::vector<std::int64_t>& sizes) {
  Tensors padded;
  std::vector<std::int64_t> lengths;
  for (std::size_t index = 0; index < shards.size(); ++index) {
    lengths.push_back(ShardRange(sizes[index], rank(), size()).padded_count);
    padded.push_back(padded_to(shards[index], lengths.back()));
  }
  const at::Tensor row = concatenate(padded, 0);
  const at::Tensor packed = at::empty({size(), row.numel()}, row.options());
  // The transports differ in the dtypes that they know, but all can move bytes.
  auto work = all_gather_flat(*group_, packed.view(-1).view(at::kByte), row.view(at::kByte));
  return [work = std::move(work), row, packed, lengths](const Tensors& full_tensors) {
    work->wait();
    if (!full_tensors.empty()) unpack(packed, lengths, full_tensors);
  };
}

}  // namespace ddplaunch
