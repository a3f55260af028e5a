#pragma once

#include <ddplaunch/options.h>

#include "worker/comm/process_group.h"

// As Context's functions of the same names.
namespace ddplaunch {

Tensors all_gather_with_grad(const ProcessGroup& group, const at::Tensor& tensor);
at::Tensor all_reduce_with_grad(const ProcessGroup& group, const at::Tensor& tensor, Op op);

}  // namespace ddplaunch
