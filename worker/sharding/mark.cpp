#include "worker/sharding/mark.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <vector>

#include "common/error.h"

namespace ddplaunch {
namespace {

// LibTorch keeps this key free for a Python library. It comes before autograd's and autocast's, so
// we see the operator that the trainer has called.
constexpr auto kMarkKey = c10::DispatchKey::DeferredInit;

std::vector<at::Tensor> tensors_among(c10::ArrayRef<c10::IValue> arguments) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& argument : arguments) {
    for (const c10::IValue& item :
         argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) {
      if (item.isTensor()) tensors.push_back(item.toTensor());
    }
  }
  return tensors;
}

void require_allowed(const Mark& mark, const c10::OperatorHandle& op,
                     const std::vector<at::Tensor>& tensors) {
  const std::string& name = op.schema().name();
  if (mark.kind == Mark::Kind::kAbsentWeight) {
    throw Error(
        "{} is used, by {}, outside its block's forward, where this rank does not hold it. Call "
        "the Sharded module and not the block inside, and keep a weight that is tied to another "
        "layer out of sharded blocks.",
        mark.name, name);
  }
  if (name == "aten::zero_" || name == "aten::detach" || name == "aten::detach_") return;
  const auto has_values = [](const at::Tensor& tensor) { return tensor.dim() > 0; };
  if (op.hasTag(at::Tag::pointwise) &&
      (mark.kind == Mark::Kind::kGradientOfPiece ||
       (op.schema().is_mutable() && std::ranges::count_if(tensors, has_values) == 1))) {
    return;
  }
  throw Error(
      "the gradient of {} is divided among the ranks, so {} would see only this rank's piece. Clip "
      "with ctx.clip_grad_norm, which also gives the norm, and step with ddplaunch::AdamW, Adam or "
      "SGD.",
      mark.name, name);
}

void guard_marked(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
  const auto tensors = tensors_among(torch::jit::last(*stack, op.schema().arguments().size()));
  for (const at::Tensor& tensor : tensors) {
    const Mark* mark = mark_of(tensor);
    if (mark == nullptr) continue;
    require_allowed(*mark, op, tensors);
    ++mark->uses;
  }
  const IgnoreMarks allowed;
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kMarkKey), stack);
}

TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&guard_marked>());
}

}  // namespace

at::Tensor with_mark(const at::Tensor& tensor, const c10::intrusive_ptr<Mark>& mark) {
  auto marked = c10::make_intrusive<c10::TensorImpl>(
      c10::Storage(tensor.storage()), tensor.key_set().add(kMarkKey), tensor.dtype());
  marked->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  marked->set_backend_meta(mark);
  return at::Tensor(std::move(marked));
}

const Mark* mark_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.key_set().has(kMarkKey)) return nullptr;
  return dynamic_cast<const Mark*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
}

IgnoreMarks::IgnoreMarks() : ExcludeDispatchKeyGuard(kMarkKey) {}

}  // namespace ddplaunch
