#pragma once

#include "worker/model/parameter_registry.h"

namespace ddplaunch {

// Collective. The joint L2 norm, equal on all ranks. Errors name the call by `caller`.
double gradient_norm(const ProcessGroup& group, ParameterRegistry& registry,
                     const Tensors& parameters, const char* caller);

// As Context::clip_grad_norm.
double clip_grad_norm(const ProcessGroup& group, ParameterRegistry& registry,
                      const Tensors& parameters, double max);

}  // namespace ddplaunch
