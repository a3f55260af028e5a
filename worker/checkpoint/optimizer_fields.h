#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <memory>
#include <variant>
#include <vector>

// What LibTorch's optimizers hold, by name. Their own serialization goes by address and position.
namespace ddplaunch {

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

// Throws Error for a class that is not derived from one that we know.
const OptimizerKind& kind_of(const torch::optim::Optimizer& optimizer);

}  // namespace ddplaunch
