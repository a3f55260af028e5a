#pragma once

#include "worker/model/parameter_registry.h"

namespace ddplaunch {

// All are collective. They return the gradients' joint L2 norm, with the same bits on all ranks. A
// tied parameter counts once, and a gradient that was never reduced is an Error.

// These wait for the device.
double gradient_norm(const ProcessGroup& group, ParameterRegistry& registry,
                     const Tensors& parameters, const char* caller);
double clip_grad_norm(const ProcessGroup& group, ParameterRegistry& registry,
                      const Tensors& parameters, double max);

// These do not. The norm is a float on the group's device.
at::Tensor gradient_norm_on_device(const ProcessGroup& group, ParameterRegistry& registry,
                                   const Tensors& parameters, const char* caller);
at::Tensor clip_grad_norm_on_device(const ProcessGroup& group, ParameterRegistry& registry,
                                    const Tensors& parameters, double max);

// These are local. The first gives what to divide the gradients by, or nothing if that is 1.
at::Tensor clipping_divisor(const at::Tensor& norm, double max);
void scale_gradients(const Tensors& parameters, const at::Tensor& factor);
void scale_gradients(const Tensors& parameters, double factor);

}  // namespace ddplaunch
