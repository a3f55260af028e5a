#pragma once

#include <ddplaunch/options.h>

#include "worker/comm/process_group.h"

namespace ddplaunch {

// As Context's functions of the same names.
Tensors all_gather_with_grad(const ProcessGroup& group, const at::Tensor& tensor);
at::Tensor all_reduce_with_grad(const ProcessGroup& group, const at::Tensor& tensor, Op op);

// The same for tensor-parallel layers. Only ctx.backward can pass through them. The sum takes over
// the memory of `term`, which no node may have saved.
//
// The backward of a sum is a sum. So a gradient that is not a partition's is one term on each rank
// of the group, and the reducer adds those up. That holds wherever the model uses a weight.
at::Tensor sum_over_tensor_group(const ProcessGroup& group, const at::Tensor& term);
Tensors gather_over_tensor_group(const ProcessGroup& group, const at::Tensor& part);

}  // namespace ddplaunch
