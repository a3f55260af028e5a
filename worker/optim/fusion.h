#pragma once

#include <ATen/core/Tensor.h>
#include <torch/optim/optimizer.h>

#include <functional>
#include <vector>

// What the fused optimizers share.
namespace ddplaunch {

using StateTensors = std::function<std::vector<at::Tensor>(torch::optim::OptimizerParamState&)>;

// Runs the closure, if there is one, and returns its loss. Throws if any gradient is local, and
// otherwise calls `update`, which sees this rank's piece of each split parameter.
at::Tensor take_step(const torch::optim::Optimizer& optimizer,
                     const torch::optim::Optimizer::LossClosure& closure,
                     const StateTensors& state_tensors, const std::function<void()>& update);

// Whether LibTorch's fused kernels are right for every parameter that has a gradient. They walk
// a parameter, its gradient and its state as flat arrays, and do not check that the layouts agree.
bool can_fuse(const torch::optim::Optimizer& optimizer, const StateTensors& state_tensors);

// The kernels do not count up versions, by which autograd refuses a graph with stale weights.
void mark_changed(const std::vector<at::Tensor>& parameters);

}  // namespace ddplaunch
