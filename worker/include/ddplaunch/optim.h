#pragma once

#include <ddplaunch/detail/export.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

// Replacements for torch::optim's classes, with the same constructors, options and saved state. A
// step is one fused pass over each parameter, and throws if a gradient was never reduced.
namespace ddplaunch {
namespace detail {
template <class Optimizer>
struct AdamSteps;

// The steps that the device has skipped, and that these parameters' counts still include.
struct SkippedSteps {
  at::Tensor count;
  std::vector<void*> parameters;
};
}  // namespace detail

class DDPLAUNCH_API AdamW : public torch::optim::AdamW {
 public:
  using torch::optim::AdamW::AdamW;
  torch::Tensor step(LossClosure closure = nullptr) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  friend struct detail::AdamSteps<AdamW>;

  mutable detail::SkippedSteps skipped_;
};

class DDPLAUNCH_API Adam : public torch::optim::Adam {
 public:
  using torch::optim::Adam::Adam;
  torch::Tensor step(LossClosure closure = nullptr) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  friend struct detail::AdamSteps<Adam>;

  mutable detail::SkippedSteps skipped_;
};

class DDPLAUNCH_API SGD : public torch::optim::SGD {
 public:
  using torch::optim::SGD::SGD;
  torch::Tensor step(LossClosure closure = nullptr) override;
  void save(torch::serialize::OutputArchive& archive) const override;
};

// An optimizer of your own that works in every mode, and that Checkpoints can track. `rule` may get
// only a shard of a parameter, so it must treat each value by itself.
class DDPLAUNCH_API ElementwiseOptimizer : public torch::optim::Optimizer {
 public:
  struct Update {
    torch::Tensor parameter;  // Change it in place.
    torch::Tensor gradient;
    std::vector<torch::Tensor> state;  // Like the parameter, and zero at first. Change it in place.
    std::int64_t step;                 // This parameter's, from 1.
    double lr;                         // Its group's.
    std::size_t group;                 // From 0. add_param_group adds more.
  };
  using Rule = std::function<void(const Update&)>;

  // Keeps `state_tensors` tensors for each parameter, from 0 to 4.
  ElementwiseOptimizer(std::vector<torch::Tensor> parameters, double lr, int state_tensors,
                       Rule rule);
  torch::Tensor step(LossClosure closure = nullptr) override;

 private:
  std::size_t state_tensors_;
  Rule rule_;
};

}  // namespace ddplaunch
