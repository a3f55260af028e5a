#include "worker/model/shard_guard.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <vector>

#include "common/error.h"
#include "worker/compat/operator_modes.h"

namespace ddplaunch {
namespace {

// LibTorch reserves this key for a Python library. It comes before the keys of autograd and
// autocast, so we see the operator that the trainer has called.
constexpr auto kGuardKey = c10::DispatchKey::DeferredInit;

void require_allowed(const ShardGuard& guard, const c10::OperatorHandle& op,
                     const std::vector<at::Tensor>& tensors) {
  const std::string& name = op.schema().name();
  if (guard.kind == ShardGuard::Kind::kFreedWeight) {
    throw Error(
        "{} is used, by {}, outside its block's forward, where this rank does not hold it. Call "
        "the Sharded module and not the block inside, and keep a weight that is tied to another "
        "layer out of sharded blocks.",
        guard.name, name);
  }
  if (name == "aten::zero_" || name == "aten::detach" || name == "aten::detach_") return;
  const auto has_values = [](const at::Tensor& tensor) { return tensor.dim() > 0; };
  if (op.hasTag(at::Tag::pointwise) &&
      (guard.kind == ShardGuard::Kind::kFsdpGradient ||
       (op.schema().is_mutable() && std::ranges::count_if(tensors, has_values) == 1))) {
    return;
  }
  throw Error(
      "the gradient of {} is divided among the ranks, so {} would see only this rank's shard. Clip "
      "with ctx.clip_grad_norm, which also gives the norm, and step with ddplaunch::AdamW, Adam or "
      "SGD.",
      guard.name, name);
}

void check_guarded_tensors(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                           torch::jit::Stack* stack) {
  const auto tensors = tensors_among(torch::jit::last(*stack, op.schema().arguments().size()));
  for (const at::Tensor& tensor : tensors) {
    const ShardGuard* guard = guard_of(tensor);
    if (guard == nullptr) continue;
    require_allowed(*guard, op, tensors);
    ++guard->uses;
  }
  const BypassShardGuards allowed;
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kGuardKey), stack);
}

TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&check_guarded_tensors>());
}

}  // namespace

at::Tensor with_guard(const at::Tensor& tensor, const c10::intrusive_ptr<ShardGuard>& guard) {
  return alias_with_key(tensor, kGuardKey, guard);
}

at::Tensor without_guard(const at::Tensor& tensor) {
  return alias_with_keys(tensor, tensor.key_set().remove(kGuardKey));
}

const ShardGuard* guard_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.key_set().has(kGuardKey)) return nullptr;
  return dynamic_cast<const ShardGuard*>(attachment_of(tensor));
}

BypassShardGuards::BypassShardGuards() : SkipDispatchKeys(kGuardKey) {}

}  // namespace ddplaunch
