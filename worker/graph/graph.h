#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "worker/graph/turns.h"

namespace ddplaunch {

struct Graph {
  std::vector<at::Tensor> leaves{};  // The tensors whose .grad() loss.backward() would add to.
  std::vector<Turn*> turns{};        // They live as long as the loss does.
};

Graph graph_of(const at::Tensor& loss);

// For each leaf, a number from 1 up that is higher the later its gradient will be complete.
using Arrivals = std::unordered_map<const c10::TensorImpl*, std::int64_t>;
Arrivals foresee_arrivals(const at::Tensor& loss);

}  // namespace ddplaunch
