#pragma once

#include <torch/optim/optimizer.h>

#include <array>
#include <cstdint>

// The options and the state of an ElementwiseOptimizer.
namespace ddplaunch {

struct ElementwiseOptions final : torch::optim::OptimizerOptions {
  explicit ElementwiseOptions(double rate) : lr(rate) {}

  std::unique_ptr<OptimizerOptions> clone() const override {
    return std::make_unique<ElementwiseOptions>(*this);
  }
  double get_lr() const override { return lr; }
  void set_lr(double rate) override { lr = rate; }

  double lr;
};

struct ElementwiseState final : torch::optim::OptimizerCloneableParamState<ElementwiseState> {
  std::int64_t step = 0;
  std::array<at::Tensor, 4> tensors;
};

}  // namespace ddplaunch
