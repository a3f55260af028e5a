#pragma once

#include <torch/optim/optimizer.h>

#include <functional>
#include <vector>

#include "worker/compat/tensors.h"

// What the fused optimizers have in common.
namespace ddplaunch {

using StateTensors = std::function<std::vector<at::Tensor>(torch::optim::OptimizerParamState&)>;

// Runs the closure, if there is one, and returns its loss. Throws if a gradient was never reduced.
// Otherwise it calls `update`, which sees only this rank's shard of each ZeRO parameter, and then
// all-gathers those parameters. `update` sees a tied weight once.
at::Tensor take_step(torch::optim::Optimizer& optimizer,
                     const torch::optim::Optimizer::LossClosure& closure,
                     const StateTensors& state_tensors, const std::function<void()>& update);

// Whether LibTorch's fused kernels are right for every parameter that has a gradient. They read a
// parameter, its gradient and its state as flat arrays, and do not check that the layouts agree.
bool can_fuse(const torch::optim::Optimizer& optimizer, const StateTensors& state_tensors);

// For torch::save, which is local and so can write only this rank's shards of the state.
void warn_if_state_is_sharded(const torch::optim::Optimizer& optimizer);

}  // namespace ddplaunch
