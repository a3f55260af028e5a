#pragma once

#include "worker/comm/process_group.h"

// The calls in which ranks get different tensors. They act as Group's functions of the same names.
namespace ddplaunch {

at::Tensor reduce_scatter(const ProcessGroup& group, const at::Tensor& tensor, Op op);
Tensors all_to_all(const ProcessGroup& group, const Tensors& tensors);
void send(const ProcessGroup& group, const at::Tensor& tensor, int to);
void receive(const ProcessGroup& group, const at::Tensor& tensor, int from);

}  // namespace ddplaunch
