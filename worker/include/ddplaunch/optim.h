#pragma once

#include <ddplaunch/detail/export.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

// Replacements for torch::optim's classes, with the same constructors, options and saved state. A
// step is one fused pass over each parameter, and throws if a gradient was never reduced.
namespace ddplaunch {

class DDPLAUNCH_API AdamW : public torch::optim::AdamW {
 public:
  using torch::optim::AdamW::AdamW;
  torch::Tensor step(LossClosure closure = nullptr) override;
};

class DDPLAUNCH_API Adam : public torch::optim::Adam {
 public:
  using torch::optim::Adam::Adam;
  torch::Tensor step(LossClosure closure = nullptr) override;
};

class DDPLAUNCH_API SGD : public torch::optim::SGD {
 public:
  using torch::optim::SGD::SGD;
  torch::Tensor step(LossClosure closure = nullptr) override;
};

}  // namespace ddplaunch
