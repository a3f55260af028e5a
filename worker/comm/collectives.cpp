#include "worker/comm/collectives.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <sstream>
#include <torch/csrc/distributed/c10d/comm.hpp>

#include "worker/comm/doubling.h"
#include "worker/device/waits.h"

namespace ddplaunch {
namespace {

using Tensors = std::vector<at::Tensor>;

// What broadcast_from_main adds to a device's peak is about twice this.
constexpr std::size_t kBroadcastBundleBytes = std::size_t{1} << 20U;

void require_fit(const Group& group, const at::Tensor& tensor, const char* collective) {
  if (!tensor.defined()) throw Error("{} was given an undefined tensor.", collective);
  if (tensor.layout() != at::kStrided) {
    throw Error("{} needs a dense tensor. Call to_dense() first.", collective);
  }
  group.for_tensors_on(tensor.device());  // Before anything is allocated beside it.
}

at::Tensor packed(const at::Tensor& tensor) {
  return tensor.detach().resolve_conj().resolve_neg().contiguous();
}

// Runs `change` on the tensor's values in row-major order, which is the same on every rank.
template <class Change>
void change_in_place(const at::Tensor& tensor, Change change) {
  const at::Tensor values = packed(tensor);
  change(values);
  if (values.const_data_ptr() != tensor.const_data_ptr()) {
    tensor.detach().copy_(values);
  } else if (!tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->bump_version();  // A graph that saved the old values must fail.
  }
}

// Backends differ in the dtypes that they know, but all can move bytes.
at::Tensor as_bytes(const at::Tensor& contiguous) {
  return contiguous.as_strided({contiguous.numel()}, {1}).view(at::kByte);
}

void reduce_packed(const Group& group, const at::Tensor& values, Op op,
                   const char* caller = nullptr) {
  c10d::AllreduceOptions options;
  if (op == Op::kMin) options.reduceOp = c10d::ReduceOp::MIN;
  if (op == Op::kMax) options.reduceOp = c10d::ReduceOp::MAX;
  Tensors tensors{values};
  static constexpr std::array kNames{"all_reduce (sum)", "all_reduce (mean)", "all_reduce (min)",
                                     "all_reduce (max)"};
  const char* name = caller != nullptr ? caller : kNames.at(static_cast<std::size_t>(op));
  group.communicate(describe_call(name, values), values.device(), [&] {
    group.for_tensors_on(values.device())->allreduce(tensors, options)->wait();
  });
}

Tensors gather_equal_sizes(const Group& group, const at::Tensor& flat) {
  std::vector<Tensors> outputs{at::empty({group.size(), flat.numel()}, flat.options()).unbind()};
  Tensors inputs{flat};
  group.communicate(describe_call("all_gather", flat), flat.device(), [&] {
    group.for_tensors_on(flat.device())->allgather(outputs, inputs)->wait();
  });
  return outputs[0];
}

// Each rank's `flat`, given every rank's length.
Tensors gather_padded(const Group& group, const at::Tensor& flat,
                      const std::vector<std::int64_t>& lengths) {
  const std::int64_t longest = std::max<std::int64_t>(1, std::ranges::max(lengths));
  Tensors gathered = gather_equal_sizes(
      group,
      flat.numel() == longest ? flat : at::constant_pad_nd(flat, {0, longest - flat.numel()}));
  for (std::size_t rank = 0; rank < gathered.size(); ++rank) {
    gathered[rank] = gathered[rank].narrow(0, 0, lengths[rank]);
  }
  return gathered;
}

template <class Number>
at::Tensor tensor_over(Number* numbers, std::size_t count) {
  return at::from_blob(numbers, {static_cast<std::int64_t>(count)},
                       c10::CppTypeToScalarType<Number>::value);
}

at::Tensor tensor_over(std::string& text) {
  return tensor_over(reinterpret_cast<std::uint8_t*>(text.data()), text.size());
}

std::vector<std::int64_t> numbers_in(const at::Tensor& tensor) {
  const auto* first = tensor.const_data_ptr<std::int64_t>();
  return {first, first + tensor.numel()};
}

// Each rank's `flat` host tensor, whatever their lengths.
Tensors gather_any_length(const Group& group, const at::Tensor& flat) {
  const auto lengths = gather_equal_sizes(group, at::full({1}, flat.numel(), at::kLong));
  return gather_padded(group, flat, numbers_in(at::cat(lengths)));
}

}  // namespace

void all_reduce(const Group& group, const at::Tensor& tensor, Op op) {
  require_fit(group, tensor, "all_reduce");
  const bool is_extreme = op == Op::kMin || op == Op::kMax;
  if (op == Op::kMean && !tensor.is_floating_point() && !tensor.is_complex()) {
    throw Error("all_reduce cannot hold a mean in a {} tensor. Convert it to floating point.",
                toString(tensor.scalar_type()));
  }
  if (is_extreme && tensor.is_complex()) throw Error("complex numbers have no minimum or maximum.");
  change_in_place(tensor, [&](const at::Tensor& values) {
    if (values.scalar_type() == at::kBool) {
      reduce_packed(group, as_bytes(values), is_extreme ? op : Op::kMax);
    } else if (values.scalar_type() == at::kShort) {  // Neither Gloo nor NCCL has it.
      const at::Tensor wider = values.to(at::kInt);
      reduce_packed(group, wider, op);
      values.copy_(wider);
    } else {
      // Half's sum overflows long before its mean does.
      const bool divide_first = op == Op::kMean && values.scalar_type() == at::kHalf;
      if (divide_first) values.div_(group.size());
      reduce_packed(group, values.is_complex() ? at::view_as_real(values) : values, op);
      if (op == Op::kMean && !divide_first) values.div_(group.size());
    }
  });
}

void broadcast(const Group& group, const at::Tensor& tensor, int root) {
  require_fit(group, tensor, "broadcast");
  if (root < 0 || root >= group.size()) {
    throw Error("broadcast's root is {}, but the ranks are 0 to {}.", root, group.size() - 1);
  }
  change_in_place(tensor, [&](const at::Tensor& values) {
    Tensors tensors{as_bytes(values)};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    group.communicate(
        describe_call(fmt::format("broadcast (from {})", root), values), values.device(),
        [&] { group.for_tensors_on(values.device())->broadcast(tensors, options)->wait(); });
  });
}

Tensors all_gather(const Group& group, const at::Tensor& tensor) {
  require_fit(group, tensor, "all_gather");
  std::vector<std::int64_t> own_header = tensor.sizes().vec();
  own_header.push_back(static_cast<std::int64_t>(tensor.scalar_type()));

  std::vector<std::vector<std::int64_t>> shapes;
  std::vector<std::int64_t> lengths;
  for (const auto& header :
       gather_any_length(group, tensor_over(own_header.data(), own_header.size()))) {
    std::vector<std::int64_t> shape = numbers_in(header);
    if (shape.back() != own_header.back()) {
      throw Error("all_gather got {} on rank {} and {} on rank {}. Give it one dtype on all ranks.",
                  toString(tensor.scalar_type()), group.rank(),
                  toString(static_cast<at::ScalarType>(shape.back())), shapes.size());
    }
    shape.pop_back();
    lengths.push_back(c10::multiply_integers(shape) * tensor.element_size());
    shapes.push_back(std::move(shape));
  }

  Tensors gathered = gather_padded(group, as_bytes(packed(tensor)), lengths);
  for (std::size_t rank = 0; rank < gathered.size(); ++rank) {
    gathered[rank] = lengths[rank] == 0
                         ? at::empty(shapes[rank], tensor.options())
                         : gathered[rank].view(tensor.scalar_type()).view(shapes[rank]);
  }
  return gathered;
}

void barrier(const Group& group) {
  // NCCL's own barrier is an all-reduce on a device that it may have to guess.
  for (const c10::Device device : group.devices()) synchronize(device);
  c10d::BarrierOptions options;
  options.device = c10::kCPU;
  group.communicate("barrier", [&] { group.for_tensors_on(c10::kCPU)->barrier(options)->wait(); });
}

void broadcast_from_main(const Group& group, const Tensors& tensors) {
  if (group.size() == 1) return;
  // In the order of first appearance, since each rank's devices have other numbers.
  std::vector<Tensors> by_device;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    const auto bundle = std::ranges::find(by_device, tensor.device(),
                                          [](const Tensors& found) { return found[0].device(); });
    (bundle == by_device.end() ? by_device.emplace_back() : *bundle).push_back(tensor);
  }
  const at::NoGradGuard no_grad;
  for (const Tensors& bundle : by_device) {
    group.communicate("a broadcast of weights or buffers", bundle[0].device(), [&] {
      c10d::broadcast_coalesced(group.for_tensors_on(bundle[0].device()), bundle,
                                kBroadcastBundleBytes);
    });
  }
}

void all_reduce(const Group& group, std::vector<std::int64_t>& numbers, Op op, const char* caller) {
  const at::Tensor values = tensor_over(numbers.data(), numbers.size());
  if (group.shared_memory() != nullptr || numbers.empty()) {
    reduce_packed(group, values, op, caller);
    return;
  }
  group.communicate(describe_call(caller, values),
                    [&] { all_reduce_by_doubling(*group.for_tensors_on(c10::kCPU), values, op); });
}

void all_reduce(const Group& group, std::vector<double>& numbers, Op op, const char* caller) {
  reduce_packed(group, tensor_over(numbers.data(), numbers.size()), op, caller);
}

std::vector<std::string> all_gather(const Group& group, std::string text) {
  std::vector<std::string> texts;
  for (const at::Tensor& bytes : gather_any_length(group, tensor_over(text))) {
    texts.emplace_back(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
  }
  return texts;
}

std::string broadcast(const Group& group, std::string text, int root, const char* caller) {
  std::vector<std::int64_t> length{group.rank() == root ? std::ssize(text) : 0};
  all_reduce(group, length, Op::kMax, caller);
  text.resize(static_cast<std::size_t>(length[0]));
  broadcast(group, tensor_over(text), root);
  return text;
}

std::optional<Error> first_error(const Group& group, const std::function<void()>& work) {
  std::string own;  // The exit code in one byte, and then the message.
  try {
    work();
  } catch (const Error& error) {
    own = static_cast<char>(error.exit_code()) + std::string(error.what());
  }
  for (const std::string& found : all_gather(group, own)) {
    if (!found.empty()) return Error(static_cast<ExitCode>(found[0]), "{}", found.substr(1));
  }
  return std::nullopt;
}

void fail_together(const Group& group, const std::function<void()>& work) {
  if (const auto error = first_error(group, work)) throw Error(*error);
}

void require_same_as_main(const Group& group, const std::vector<std::string>& facts,
                          std::string_view subject, std::string_view fix) {
  const std::string mains = broadcast(group, fmt::to_string(fmt::join(facts, std::string(1, '\0'))),
                                      0, "the check of a new replica or loader");

  std::istringstream remaining(mains);
  for (std::size_t index = 0;; ++index) {
    std::string main_fact;
    std::getline(remaining, main_fact, '\0');
    const std::string own_fact = index < facts.size() ? facts[index] : "";
    if (own_fact != main_fact) {
      const auto shown = [](const std::string& fact) { return fact.empty() ? "nothing" : fact; };
      throw Error("{} differs between ranks: rank {} has {} where rank 0 has {}. {}", subject,
                  group.rank(), shown(own_fact), shown(main_fact), fix);
    }
    if (own_fact.empty()) return;
  }
}

}  // namespace ddplaunch
