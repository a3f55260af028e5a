#pragma once

#include <torch/optim/optimizer.h>

#include <functional>
#include <vector>

#include "worker/compat/tensors.h"
#include "worker/optim/fused_call.h"

// What the optimizers have in common.
namespace ddplaunch {

using StateTensors = std::function<std::vector<at::Tensor>(torch::optim::OptimizerParamState&)>;

// Floats that a step takes from the device. Each may be undefined.
struct GradientScaling {
  at::Tensor divisor{};         // Of every gradient.
  at::Tensor has_overflowed{};  // If it is 1, the step changes nothing.

  // For a fused kernel.
  GradientScaling on(c10::Device device) const;
};

// How one kind of optimizer changes the parameters in its groups. The groups then hold only one
// bucket of their parameters, with this rank's shard of each ZeRO parameter and a tied weight once.
struct UpdateRule {
  StateTensors state_tensors;
  std::function<void()> unfused;
  // The rest is for an optimizer that has a fused kernel.
  std::function<FusedCalls(const GradientScaling&)> fused{};
  std::function<bool()> can_fuse{};
  // Called once before the buckets, if the step is taken or may be. `has_overflowed` is defined if
  // only the fused kernel will know.
  std::function<void(const at::Tensor& has_overflowed)> begin{};
  std::function<bool()> can_skip_on_device{};
  // A group's options, apart from the rate. A captured graph holds them as constants.
  std::function<std::vector<double>(const torch::optim::OptimizerOptions&)> constants{};
};

// Runs the closure, if there is one, and returns its loss. Throws if a gradient was never reduced.
// Otherwise it updates the parameters, and all-gathers those of ZeRO.
at::Tensor take_step(torch::optim::Optimizer& optimizer,
                     const torch::optim::Optimizer::LossClosure& closure, const UpdateRule& rule,
                     const GradientScaling& scaling = {});

// Undefined unless a graph may capture the step.
at::Tensor learning_rate_on(torch::optim::Optimizer& optimizer, std::size_t group,
                            c10::Device device);

// Binds the second argument of kernel(lists, rate) to that tensor, or else to a double.
template <class Kernel>
auto with_learning_rate(torch::optim::Optimizer& optimizer, std::size_t group, c10::Device device,
                        Kernel kernel) {
  return
      [kernel = std::move(kernel), tensor = learning_rate_on(optimizer, group, device),
       number = optimizer.param_groups()[group].options().get_lr()](const FusedCall::Lists& lists) {
        tensor.defined() ? kernel(lists, tensor) : kernel(lists, number);
      };
}

// Each takes a step and returns true, if the optimizer is exactly one of its classes of ours.
bool try_adam_step(torch::optim::Optimizer& optimizer, const GradientScaling& scaling);
bool try_sgd_step(torch::optim::Optimizer& optimizer, const GradientScaling& scaling);
// Any optimizer's step. It waits for the device only to skip a step that is not fused.
void step_scaled(torch::optim::Optimizer& optimizer, const GradientScaling& scaling);

// Takes the steps that the device has skipped out of Adam's counts. It waits if there may be any.
void settle_skipped_steps(const torch::optim::Optimizer& optimizer);

std::vector<at::Tensor> parameters_of(const torch::optim::Optimizer& optimizer);

// For torch::save, which is local and so can write only this rank's shards of the state.
void warn_if_state_is_sharded(const torch::optim::Optimizer& optimizer);

}  // namespace ddplaunch
