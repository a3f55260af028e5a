#pragma once

#include <ddplaunch/detail/export.h>
#include <torch/nn/module.h>

#include <string>
#include <utility>
#include <vector>

namespace ddplaunch::detail {

// parameters() would list a weight once for each name, and an optimizer would update it as often.
// This module registers a tied weight once. Weight files still know all of its names.
class DDPLAUNCH_API ModuleWithTiedNames : public torch::nn::Module {
 public:
  using Module::Module;

  std::vector<std::pair<std::string, at::Tensor>> further_names;
};

}  // namespace ddplaunch::detail
