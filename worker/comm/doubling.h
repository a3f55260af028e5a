#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/options.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace ddplaunch {

// Collective. An all-reduce of a few integers on the host, in log N exchanges between pairs. Gloo's
// own takes 2N, on another thread, and every backward waits for one of these before it can start.
void all_reduce_by_doubling(c10d::ProcessGroup& group, const at::Tensor& values, Op op);

}  // namespace ddplaunch
