#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "worker/comm/group.h"

namespace ddplaunch {

// Collective. The joint L2 norm, the same on all ranks. `caller` is what errors name the call by.
double gradient_norm(const Group& group, const std::vector<at::Tensor>& parameters,
                     const char* caller);
// As Context::clip_grad_norm.
double clip_grad_norm(const Group& group, const std::vector<at::Tensor>& parameters, double max);

}  // namespace ddplaunch
