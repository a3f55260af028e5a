#pragma once

#include <ATen/core/Tensor.h>
#include <torch/optim/optimizer.h>

#include <vector>

#include "worker/optim/fusion.h"
#include "worker/sharding/division.h"

namespace ddplaunch {

// While this lives, each split parameter that has a gradient stands for this rank's piece of it, so
// that any optimizer's step updates just that, and keeps state for no more.
class PieceStep {
 public:
  PieceStep(const torch::optim::Optimizer& optimizer, const StateTensors& state_tensors);
  PieceStep(const PieceStep&) = delete;
  PieceStep& operator=(const PieceStep&) = delete;
  ~PieceStep();

  // Collective, if any parameter is split. Gives each the other ranks' pieces.
  void gather() const;

 private:
  struct Split {
    at::Tensor parameter;
    const Division* division;
    at::Tensor whole;
    at::Tensor row_major;  // A copy, if `whole` is laid out otherwise.
    at::Tensor piece;      // Of `row_major`.
  };

  IgnoreMarks gradients_match_;
  std::vector<Split> split_;
};

}  // namespace ddplaunch
