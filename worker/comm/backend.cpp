#include "worker/comm/backend.h"

#include <ATen/ATen.h>

#include <array>
#include <bit>
#include <numeric>

#include "worker/comm/shard_range.h"
#include "worker/compat/c10d.h"
#include "worker/compat/tensors.h"

namespace ddplaunch {
namespace {

// A coalesced broadcast adds about twice this to a device's peak memory.
constexpr std::size_t kBroadcastBufferBytes = std::size_t{1} << 20U;
// Gloo keeps a trainer's messages apart from ours by these.
constexpr int kIntegersTag = 0;
constexpr int kMessageTag = 1;

at::Tensor padded_to(const at::Tensor& flat, std::int64_t length) {
  return flat.numel() == length ? flat : at::constant_pad_nd(flat, {0, length - flat.numel()});
}

at::Tensor concatenate(const Tensors& tensors, std::int64_t dim) {
  return tensors.size() == 1 ? tensors[0] : at::cat(tensors, dim);
}

// The tensors joined along their last dimension, and where each starts.
struct Packed {
  // A GPU's fused optimizers use vector loads only if each starts at a multiple of 16 bytes.
  explicit Packed(const Tensors& tensors) {
    const at::Tensor& first = tensors[0];
    const bool aligns = !first.is_cpu() && has_fused_optimizers(first.device());
    const std::int64_t multiple = aligns ? std::max<std::int64_t>(1, 16 / first.element_size()) : 1;
    Tensors parts;
    at::Tensor zeros;
    std::int64_t length = 0;
    for (const at::Tensor& tensor : tensors) {
      if (const std::int64_t gap = (multiple - length % multiple) % multiple; gap > 0) {
        if (!zeros.defined()) {
          zeros = first.new_zeros({first.dim() == 1 ? multiple : first.size(0) * multiple});
        }
        parts.push_back(first.dim() == 1 ? zeros.narrow(0, 0, gap)
                                         : zeros.narrow(0, 0, first.size(0) * gap).view({-1, gap}));
        length += gap;
      }
      parts.push_back(tensor);
      starts.push_back(std::exchange(length, length + tensor.size(-1)));
    }
    values = concatenate(parts, -1);
  }

  at::Tensor values;
  std::vector<std::int64_t> starts;
};

// `packed` has one row of bytes for each rank, which holds that rank's padded shard of each tensor.
void unpack(const at::Tensor& packed, const std::vector<std::int64_t>& lengths,
            const Tensors& full_tensors) {
  Tensors tables;
  for (std::size_t index = 0; index < full_tensors.size(); ++index) {
    const std::array shape{packed.size(0), lengths[index]};
    const at::Tensor full = bytes_of(full_tensors[index]);
    tables.push_back(full.numel() == shape[0] * shape[1] ? full.view(shape)
                                                         : packed.new_empty(shape));
  }
  at::split_with_sizes_copy_out(tables, packed, lengths, 1);
  for (std::size_t index = 0; index < full_tensors.size(); ++index) {
    const at::Tensor full = bytes_of(full_tensors[index]);
    if (tables[index].numel() == full.numel()) continue;
    full.copy_(tables[index].view(-1).narrow(0, 0, full.numel()));
  }
}

}  // namespace

at::Tensor real_values(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

at::Tensor bytes_of(const at::Tensor& contiguous) {
  return contiguous.as_strided({contiguous.numel()}, {1}).view(at::kByte);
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
    group_->send(own, rank() - paired, kIntegersTag)->wait();
    group_->recv(own, rank() - paired, kIntegersTag)->wait();
    return;
  }
  const bool acts_for_another = rank() + paired < size();
  if (acts_for_another) {
    group_->recv(theirs, rank() + paired, kIntegersTag)->wait();
    combine();
  }
  for (int distance = 1; distance < paired; distance *= 2) {
    const int partner = rank() / distance % 2 == 0 ? rank() + distance : rank() - distance;
    const auto received = group_->recv(theirs, partner, kIntegersTag);
    group_->send(own, partner, kIntegersTag)->wait();
    received->wait();
    combine();
  }
  if (acts_for_another) group_->send(own, rank() + paired, kIntegersTag)->wait();
}

PendingReduction Backend::start_all_reduce(const std::string& /*call*/, const Tensors& tensors,
                                           Op op) {
  std::vector<std::int64_t> sizes;
  sizes.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) sizes.push_back(tensor.numel());
  const Packed packed(tensors);
  Tensors sent{real_values(packed.values)};
  c10d::AllreduceOptions options;
  if (op == Op::kMin) options.reduceOp = c10d::ReduceOp::MIN;
  if (op == Op::kMax) options.reduceOp = c10d::ReduceOp::MAX;
  return [work = group_->allreduce(sent, options), packed, sizes] {
    work->wait();
    Tensors sums;
    for (const std::int64_t size : sizes) {
      sums.push_back(packed.values.narrow(0, packed.starts[sums.size()], size));
    }
    return sums;
  };
}

PendingReduction Backend::start_reduce_scatter(const std::string& call,
                                               const Tensors& full_tensors) {
  std::vector<ShardRange> ranges;
  Tensors tables;  // Each has one row for each rank.
  for (const at::Tensor& full : full_tensors) {
    const std::int64_t length = ranges.emplace_back(full.numel(), rank(), size()).padded_count;
    tables.push_back(padded_to(full.view(-1), length * size()).view({size(), length}));
  }
  const Packed packed(tables);
  return [finish = start_sum_of_rows(call, packed.values), ranges, starts = packed.starts] {
    const at::Tensor sums = finish();
    Tensors shards;
    for (const ShardRange& range : ranges) {
      // Views would share one version, and zero_grad() refuses them.
      shards.push_back(sums.narrow(0, starts[shards.size()], range.count).variable_data());
    }
    return shards;
  };
}

Tensors Backend::scatter(const std::string& /*call*/, const Tensors& full_tensors) {
  Tensors shards;
  for (const at::Tensor& full : full_tensors) {
    const ShardRange range(full.numel(), rank(), size());
    Tensors own{bytes_of(at::empty({range.padded_count}, full.options()))};
    std::vector<Tensors> of_all_ranks;
    if (rank() == 0) {
      const at::Tensor padded = padded_to(full.view(-1), range.padded_count * size());
      of_all_ranks.push_back(bytes_of(padded).view({size(), own[0].numel()}).unbind());
    }
    if (full.numel() > 0) group_->scatter(own, of_all_ranks)->wait();
    shards.push_back(own[0].view(full.scalar_type()).narrow(0, 0, range.count).clone());
  }
  return shards;
}

PendingAllGather Backend::start_all_gather(const std::string& call, const Tensors& shards,
                                           const std::vector<std::int64_t>& sizes) {
  Tensors padded;
  std::vector<std::int64_t> lengths;
  for (std::size_t index = 0; index < shards.size(); ++index) {
    const std::int64_t count = ShardRange(sizes[index], rank(), size()).padded_count;
    lengths.push_back(padded.emplace_back(bytes_of(padded_to(shards[index], count))).numel());
  }
  return [finish = start_gather_of_rows(call, concatenate(padded, 0)),
          lengths](const Tensors& full_tensors) {
    const at::Tensor packed = finish();
    if (!full_tensors.empty()) unpack(packed, lengths, full_tensors);
  };
}

// In these three, the result holds the input until the transport has read it.
PendingTensor Backend::start_sum_of_rows(const std::string& /*call*/, const at::Tensor& table) {
  at::Tensor sums = at::empty({table.size(1)}, table.options());
  auto work = reduce_scatter_flat(*group_, real_values(sums).view(-1), real_values(table).view(-1));
  return [work = std::move(work), table, sums = std::move(sums)]() -> at::Tensor {
    work->wait();
    return sums;
  };
}

PendingTensor Backend::start_gather_of_rows(const std::string& /*call*/, const at::Tensor& row) {
  at::Tensor table = at::empty({size(), row.numel()}, row.options());
  auto work = all_gather_flat(*group_, table.view(-1), row);
  return [work = std::move(work), row, table = std::move(table)]() -> at::Tensor {
    work->wait();
    return table;
  };
}

PendingTensor Backend::start_all_to_all(at::Tensor bytes, std::vector<std::int64_t> sent,
                                        std::vector<std::int64_t> received) {
  at::Tensor result = bytes.new_empty({std::reduce(received.begin(), received.end())});
  return [work = all_to_all_flat(*group_, result, bytes, received, sent), bytes,
          result]() -> at::Tensor {
    work->wait();
    return result;
  };
}

void Backend::send(const at::Tensor& bytes, int to) {
  Tensors tensors{bytes};
  group_->send(tensors, to, kMessageTag)->wait();
}

void Backend::receive(const at::Tensor& bytes, int from) {
  Tensors tensors{bytes};
  group_->recv(tensors, from, kMessageTag)->wait();
}

}  // namespace ddplaunch
