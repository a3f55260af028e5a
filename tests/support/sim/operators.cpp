// Every other operator, collectives included, runs the CPU's kernel over the device's memory.

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>
#include <unistd.h>

#include <csignal>
#include <sstream>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "tests/support/sim/simulator.h"

namespace sim {
namespace {

using c10::IValue;

// `value` with `change` applied to each tensor in it.
// NOLINTNEXTLINE(misc-no-recursion): lists hold lists.
IValue map_tensors(const IValue& value,
                   const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  const auto list = value.toList().copy();
  for (std::size_t index = 0; index < list.size(); ++index) {
    list.set(index, map_tensors(list.get(index), change));
  }
  return list;
}

// One call, with host aliases in place of its arguments.
class HostCall {
 public:
  explicit HostCall(const c10::FunctionSchema& schema) : schema_(schema) {}

  at::Tensor lend(const at::Tensor& tensor, bool is_written) {
    if (tensor.is_cpu() && (tensor.dim() == 0 || schema_.name().starts_with("aten::index"))) {
      return tensor;
    }
    // CUDA refuses this too.
    TORCH_CHECK(!device_ || device_ == tensor.device(), schema_.name(), " got tensors on ",
                device_.value_or(c10::kCPU), " and on ", tensor.device());
    device_ = tensor.device();
    // An alias cannot be resized, as an empty `out` is about to be, or a loss's on the way.
    const bool may_grow = is_written && tensor.numel() <= 1;
    const at::Tensor alias = may_grow ? on_host(tensor).clone() : on_host(tensor);
    loans_.push_back({tensor, alias, may_grow});
    return alias;
  }

  void settle() const {
    for (const auto& [tensor, alias, may_have_grown] : loans_) {
      if (may_have_grown) on_host(tensor.resize_(alias.sizes())).copy_(alias);
    }
    if (!loans_.empty()) inject_fault(schema_.name(), on_host(loans_[0].tensor));
  }

  at::Tensor take_back(const at::Tensor& result) const {
    for (const Loan& loan : loans_) {
      if (loan.alias.is_same(result)) return loan.tensor;
    }
    const at::Tensor placed =
        at::empty_like(result, result.options().device(device_.value_or(kType)));
    on_host(placed).copy_(result);
    return placed;
  }

  std::int64_t largest_bytes() const {
    std::size_t largest = 0;
    for (const Loan& loan : loans_) largest = std::max(largest, loan.tensor.nbytes());
    return static_cast<std::int64_t>(largest);
  }

 private:
  struct Loan {
    at::Tensor tensor;
    at::Tensor alias;
    bool may_grow;
  };

  const c10::FunctionSchema& schema_;
  std::optional<c10::Device> device_;
  std::vector<Loan> loans_;
};

bool only_makes_a_view(const c10::FunctionSchema& schema) {
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return (alias != nullptr && !alias->isWrite()) || schema.name() == "aten::set_";
}

void count_call(const std::string& name, const HostCall& call) {
  if (name == "aten::_local_scalar_dense") {  // It is item().
    count(&DeviceCounts::host_waits);
  } else if (name.starts_with("c10d::")) {
    count(&DeviceCounts::collective_bytes,
          call.largest_bytes() * (name == "c10d::allreduce_" ? 2 : 1));
  } else {
    count(&DeviceCounts::launches);
    if (name == "aten::equal" || name == "aten::nonzero") count(&DeviceCounts::host_waits);
  }
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);

void capture_call(const c10::OperatorHandle& op, torch::jit::Stack arguments,
                  c10::ArrayRef<IValue> results) {
  for (IValue& argument : arguments) argument = map_tensors(argument, by_address);
  std::vector<at::Tensor> outputs;
  for (const IValue& result : results) {
    map_tensors(result,
                [&](const at::Tensor& tensor) { return outputs.emplace_back(by_address(tensor)); });
  }
  running_capture()->work.emplace_back([op, arguments, outputs] {
    torch::jit::Stack stack = arguments;
    for (const IValue& argument : stack) {
      map_tensors(argument,
                  [](const at::Tensor& tensor) { return require_allocated(tensor), tensor; });
    }
    run_on_host(op, &stack);
    auto output = outputs.begin();
    for (const IValue& result : stack) {
      map_tensors(result, [&](const at::Tensor& tensor) {
        const at::Tensor& place = *output++;
        return place.data_ptr() == tensor.data_ptr() ? tensor
                                                     : on_host(place).copy_(on_host(tensor));
      });
    }
  });
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
  if (only_makes_a_view(schema)) {  // Those kernels serve any device.
    op.redispatchBoxed(cpu, stack);
    return;
  }
  HostCall call(schema);
  const std::size_t base = stack->size() - schema.arguments().size();
  const torch::jit::Stack arguments(stack->begin() + static_cast<std::ptrdiff_t>(base),
                                    stack->end());
  for (std::size_t index = base; index < stack->size(); ++index) {
    const auto* alias = schema.arguments()[index - base].alias_info();
    IValue& argument = (*stack)[index];
    if (argument.isDevice()) argument = c10::Device(c10::kCPU);
    argument = map_tensors(argument, [&](const at::Tensor& tensor) {
      return call.lend(tensor, alias != nullptr && alias->isWrite());
    });
  }
  op.redispatchBoxed(cpu, stack);
  if (schema.name().starts_with("c10d::")) stack->back().toCustomClass<c10d::Work>()->wait();
  call.settle();
  count_call(schema.name(), call);
  for (std::size_t index = base; index < stack->size(); ++index) {
    (*stack)[index] = map_tensors((*stack)[index],
                                  [&](const at::Tensor& result) { return call.take_back(result); });
  }
  if (running_capture() != nullptr) capture_call(op, arguments, c10::ArrayRef(*stack).slice(base));
}

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace

void inject_fault(std::string_view operator_name, const at::Tensor& result) {
  const char* order = std::getenv("SIM_FAULT");
  const char* own_rank = std::getenv("RANK");
  if (order == nullptr || own_rank == nullptr) return;
  std::string rank;
  std::string name;
  std::string fault;
  std::istringstream(order) >> rank >> name >> fault;
  if (rank != own_rank || name != operator_name) return;
  if (fault == "hang") pause();
  if (fault == "stop") std::raise(SIGSTOP);
  if (fault == "stray") at::empty({256}, c10::Device(kType, 0));
  if (fault == "corrupt") *static_cast<unsigned char*>(result.data_ptr()) ^= 1U;
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

// These have kernels for our key already, which would pass the fallback by.
TORCH_LIBRARY_IMPL(c10d, PrivateUse1, library) {
  Silence about_overriding;
  const c10::WarningUtils::WarningHandlerGuard guard(&about_overriding);
  for (const char* name :
       {"allreduce_", "broadcast_", "_allgather_base_", "_reduce_scatter_base_"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  for (const char* name : {"convolution", "convolution_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
  // Without this kernel, ddplaunch takes the device to have no fused optimizers.
  if (std::getenv("SIM_UNFUSED") != nullptr) return;
  library.impl("_fused_adamw_", torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

}  // namespace sim
