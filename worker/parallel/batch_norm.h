#pragma once

#include <ATen/core/Tensor.h>

#include "worker/comm/group.h"

// BatchNorm's arithmetic over all ranks' samples, for inputs of [samples, channels, ...].
namespace ddplaunch {

// On the input's device, and at least as precise as float.
struct BatchStatistics {
  at::Tensor count;  // Of a channel's values.
  at::Tensor mean;
  at::Tensor variance;  // Biased.
};

// Collective. The same bits on all ranks.
BatchStatistics statistics_over_ranks(const Group& group, const at::Tensor& input);

// Local, but its backward is collective. `weight` and `bias` may be undefined.
at::Tensor normalize_over_ranks(const Group& group, const at::Tensor& input,
                                const at::Tensor& weight, const at::Tensor& bias,
                                const BatchStatistics& batch, double epsilon);

}  // namespace ddplaunch
