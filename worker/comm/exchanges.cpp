#include "worker/comm/exchanges.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "worker/comm/collectives.h"
#include "worker/compat/tensors.h"

namespace ddplaunch {
namespace {

// What a tensor is. It goes before the values, as no transport compares the two ends of a message.
struct TensorHeader {
  static constexpr std::int64_t kMaxDims = 29;
  static constexpr std::int64_t kLength = 3 + kMaxDims;

  explicit TensorHeader(const at::Tensor& tensor)
      : dtype(tensor.scalar_type()), is_on_host(tensor.is_cpu()), shape(tensor.sizes().vec()) {
    if (tensor.dim() <= kMaxDims) return;
    throw Error("a tensor of {} dimensions cannot be sent. Reshape it to at most {}.", tensor.dim(),
                kMaxDims);
  }
  explicit TensorHeader(const std::int64_t* numbers)
      : dtype(static_cast<at::ScalarType>(numbers[0])),
        is_on_host(numbers[1] != 0),
        shape(numbers + 3, numbers + 3 + numbers[2]) {}

  at::Tensor encode() const {
    std::vector<std::int64_t> numbers{static_cast<std::int64_t>(dtype), is_on_host ? 1 : 0,
                                      std::ssize(shape)};
    numbers.insert(numbers.end(), shape.begin(), shape.end());
    numbers.resize(kLength);
    return at::tensor(numbers, at::kLong);
  }
  std::string kind() const {
    return fmt::format("{} on the {}", toString(dtype), is_on_host ? "host" : "device");
  }
  bool operator==(const TensorHeader&) const = default;

  at::ScalarType dtype;
  bool is_on_host;
  std::vector<std::int64_t> shape;
};

// Gloo sends only from the host's memory.
c10::Device carrier_of(const ProcessGroup& group, const at::Tensor& tensor) {
  return group.backend_kind() == BackendKind::kNccl ? tensor.device() : c10::Device(c10::kCPU);
}

int world_rank_of_peer(const ProcessGroup& group, int peer, const char* call) {
  if (peer >= 0 && peer < group.size() && peer != group.rank()) return group.world_rank(peer);
  throw Error(
      "{} got the rank {}, but this is rank {} of a group of {}. Name another rank, by its number "
      "in the group.",
      call, peer, group.rank(), group.size());
}

}  // namespace

at::Tensor reduce_scatter(const ProcessGroup& group, const at::Tensor& tensor, Op op) {
  require_usable(group, tensor, "reduce_scatter");
  if (tensor.dim() == 0) throw Error("reduce_scatter divides dimension 0. Give it no scalar.");
  const at::Tensor values = row_major(tensor);
  const auto own = static_cast<std::size_t>(group.rank());
  const bool is_plain_sum = op == Op::kSum && tensor.is_floating_point();
  if (!is_plain_sum) {  // Only all_reduce makes the transports agree on the other cases.
    const at::Tensor all = values.clone();
    all_reduce(group, all, op);
    return all.tensor_split(group.size())[own].clone();
  }
  Tensors parts = values.tensor_split(group.size());
  const std::vector<std::int64_t> shape = parts[own].sizes().vec();
  const std::int64_t longest = parts[0].numel();
  const bool is_even = parts.back().numel() == longest;
  for (at::Tensor& part : parts) {
    if (!is_even) part = at::constant_pad_nd(part.flatten(), {0, longest - part.numel()});
  }
  const at::Tensor sums = start_reduce_scatter(group, "reduce_scatter",
                                               {is_even ? values : at::cat(parts)}, false)()[0];
  return sums.narrow(0, 0, c10::multiply_integers(shape)).view(shape);
}

Tensors all_to_all(const ProcessGroup& group, const Tensors& tensors) {
  if (std::ssize(tensors) != group.size()) {
    throw Error("all_to_all got {} tensors in a group of {}. Give it one for each rank.",
                tensors.size(), group.size());
  }
  Tensors headers;
  Tensors bytes;
  std::vector<std::int64_t> sent;
  for (const at::Tensor& tensor : tensors) {
    require_usable(group, tensor, "all_to_all");
    if (tensor.dtype() != tensors[0].dtype() || tensor.device() != tensors[0].device()) {
      throw Error("all_to_all got {} and {}. Give it one dtype and device.", tensors[0].toString(),
                  tensor.toString());
    }
    headers.push_back(TensorHeader(tensor).encode());
    sent.push_back(bytes.emplace_back(bytes_of(row_major(tensor))).numel());
  }
  const TensorHeader own(tensors[0]);
  const auto exchange = [&](const at::Tensor& all, const auto& to_each, const auto& from_each) {
    return group.communicate("all_to_all of " + own.kind(), all.device(),
                             [&](Backend& backend, const auto& /*call*/) {
                               return backend.start_all_to_all(all, to_each, from_each)();
                             });
  };
  const std::vector<std::int64_t> of_headers(tensors.size(), TensorHeader::kLength * 8);
  const at::Tensor theirs = exchange(bytes_of(at::cat(headers)), of_headers, of_headers);

  std::vector<TensorHeader> expected;
  std::vector<std::int64_t> received;
  for (const at::Tensor& numbers : theirs.view(at::kLong).split(TensorHeader::kLength)) {
    const TensorHeader& header = expected.emplace_back(numbers.const_data_ptr<std::int64_t>());
    if (header.kind() != own.kind()) {
      throw Error("all_to_all got {} on rank {} and {} on rank {}. Give it one kind on all ranks.",
                  own.kind(), group.world_rank(group.rank()), header.kind(),
                  group.world_rank(static_cast<int>(received.size())));
    }
    received.push_back(c10::multiply_integers(header.shape) * tensors[0].element_size());
  }
  Tensors results = exchange(at::cat(bytes).to(carrier_of(group, tensors[0])), sent, received)
                        .to(tensors[0].device())
                        .split_with_sizes(received);
  for (std::size_t rank = 0; rank < results.size(); ++rank) {
    const std::vector<std::int64_t>& shape = expected[rank].shape;
    results[rank] = received[rank] == 0 ? tensors[0].detach().new_empty(shape)
                                        : results[rank].view(own.dtype).view(shape);
  }
  return results;
}

void send(const ProcessGroup& group, const at::Tensor& tensor, int to) {
  require_usable(group, tensor, "send");
  const std::string call = fmt::format("a send to rank {}", world_rank_of_peer(group, to, "send"));
  const at::Tensor header = TensorHeader(tensor).encode();
  const at::Tensor values = row_major(tensor).to(carrier_of(group, tensor));
  group.communicate_with_one(call, [&] {
    group.backend_for(c10::kCPU).send(bytes_of(header), to);
    if (values.numel() > 0) group.backend_for(values.device()).send(bytes_of(values), to);
  });
}

void receive(const ProcessGroup& group, const at::Tensor& tensor, int from) {
  require_usable(group, tensor, "receive");
  const int sender = world_rank_of_peer(group, from, "receive");
  const TensorHeader own(tensor);
  const at::Tensor header = own.encode();
  change_in_place(tensor, [&](const at::Tensor& target) {
    const c10::Device carrier = carrier_of(group, tensor);
    const at::Tensor values = target.device() == carrier
                                  ? target
                                  : at::empty(target.sizes(), target.options().device(carrier));
    group.communicate_with_one(fmt::format("a receive from rank {}", sender), [&] {
      group.backend_for(c10::kCPU).receive(bytes_of(header), from);
      if (const TensorHeader theirs(header.const_data_ptr<std::int64_t>()); theirs != own) {
        throw Error("rank {} sends {} of {}, but receive got {} of {}. Give both ends the same.",
                    sender, theirs.shape, theirs.kind(), own.shape, own.kind());
      }
      if (values.numel() > 0) group.backend_for(carrier).receive(bytes_of(values), from);
    });
    if (!values.is_same(target)) target.copy_(values);
  });
}

}  // namespace ddplaunch
