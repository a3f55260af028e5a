#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <memory>
#include <variant>
#include <vector>

namespace ddplaunch {

// We store the fields of LibTorch's optimizers by name. Its own files use addresses and positions.
struct OptimizerField {
  const char* name;
  std::variant<double*, bool*, std::int64_t*, at::Tensor*> place;
};
using OptimizerFields = std::vector<OptimizerField>;

struct OptimizerKind {
  const char* name;
  bool (*includes)(const torch::optim::Optimizer&);
  OptimizerFields (*options)(torch::optim::OptimizerOptions&);
  OptimizerFields (*state)(torch::optim::OptimizerParamState&);
  std::unique_ptr<torch::optim::OptimizerParamState> (*new_state)();
};

// Throws Error for an unknown class.
const OptimizerKind& kind_of(const torch::optim::Optimizer& optimizer);

}  // namespace ddplaunch
