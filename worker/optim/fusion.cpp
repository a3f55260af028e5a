#include "worker/optim/fusion.h"

#include <ATen/autocast_mode.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "worker/optim/piece_step.h"
#include "worker/parallel/unreduced.h"

namespace ddplaunch {
namespace {

bool is_laid_out_like(const at::Tensor& tensor, const at::Tensor& parameter) {
  if (tensor.layout() != at::kStrided || tensor.device() != parameter.device() ||
      tensor.dtype() != parameter.dtype() || tensor.sizes() != parameter.sizes()) {
    return false;
  }
  // CUDA's kernels insist on equal strides even along a dimension of size 1, where none is taken.
  if (parameter.is_cuda()) return tensor.strides() == parameter.strides();
  for (std::int64_t dim = 0; dim < parameter.dim(); ++dim) {
    if (parameter.size(dim) > 1 && tensor.stride(dim) != parameter.stride(dim)) return false;
  }
  return true;
}

}  // namespace

at::Tensor take_step(const torch::optim::Optimizer& optimizer,
                     const torch::optim::Optimizer::LossClosure& closure,
                     const StateTensors& state_tensors, const std::function<void()>& update) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode with_gradients(true);
    loss = closure();
  }
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      UnreducedGradients::instance().require_reduced(parameter);
    }
  }
  const at::NoGradGuard no_grad;
  const PieceStep pieces(optimizer, state_tensors);
  update();
  pieces.gather();
  at::autocast::clear_cache();  // It holds casts of the old weights.
  return loss;
}

bool can_fuse(const torch::optim::Optimizer& optimizer, const StateTensors& state_tensors) {
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      const auto agrees = [&](const at::Tensor& tensor) {
        return !tensor.defined() || is_laid_out_like(tensor, parameter);
      };
      const auto state = optimizer.state().find(parameter.unsafeGetTensorImpl());
      const bool fusable = (parameter.is_cpu() || parameter.is_cuda()) &&
                           parameter.is_floating_point() && parameter.layout() == at::kStrided &&
                           parameter.is_non_overlapping_and_dense() && agrees(parameter.grad()) &&
                           (state == optimizer.state().end() ||
                            std::ranges::all_of(state_tensors(*state->second), agrees));
      if (!fusable) return false;
    }
  }
  return true;
}

void mark_changed(const std::vector<at::Tensor>& parameters) {
  for (const at::Tensor& parameter : parameters) parameter.unsafeGetTensorImpl()->bump_version();
}

}  // namespace ddplaunch
