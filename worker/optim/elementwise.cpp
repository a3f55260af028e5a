#include "worker/optim/elementwise.h"

#include <ATen/ATen.h>
#include <ddplaunch/optim.h>

#include <utility>

#include "common/error.h"
#include "worker/optim/step.h"

namespace ddplaunch {
namespace {

std::vector<at::Tensor> own_state_of(torch::optim::OptimizerParamState& state) {
  const auto& tensors = static_cast<const ElementwiseState&>(state).tensors;
  return {tensors.begin(), tensors.end()};
}

}  // namespace

ElementwiseOptimizer::ElementwiseOptimizer(std::vector<torch::Tensor> parameters, double lr,
                                           int state_tensors, Rule rule)
    : Optimizer(std::move(parameters), std::make_unique<ElementwiseOptions>(lr)),
      state_tensors_(static_cast<std::size_t>(state_tensors)),
      rule_(std::move(rule)) {
  if (rule_ && state_tensors_ <= ElementwiseState().tensors.size()) return;
  throw Error("ElementwiseOptimizer got {} state tensors{}. Give it 0 to {}, and a function.",
              state_tensors, rule_ ? "" : " and no rule", ElementwiseState().tensors.size());
}

torch::Tensor ElementwiseOptimizer::step(LossClosure closure) {
  const auto update = [&](const at::Tensor& parameter, std::size_t group) {
    auto& slot = state_[id_of(parameter)];
    if (!slot) slot = std::make_unique<ElementwiseState>();
    auto& state = static_cast<ElementwiseState&>(*slot);
    std::vector<at::Tensor> tensors;
    for (std::size_t index = 0; index < state_tensors_; ++index) {
      at::Tensor& tensor = state.tensors.at(index);
      if (!tensor.defined()) tensor = at::zeros_like(parameter);
      tensors.push_back(tensor);
    }
    const at::Tensor& gradient = parameter.grad();
    rule_({.parameter = parameter,
           .gradient = gradient.is_sparse() ? gradient.to_dense() : gradient,
           .state = std::move(tensors),
           .step = ++state.step,
           .lr = param_groups_[group].options().get_lr(),
           .group = group});
  };
  const auto update_all = [&] {
    for (std::size_t group = 0; group < param_groups_.size(); ++group) {
      for (const at::Tensor& parameter : param_groups_[group].params()) update(parameter, group);
    }
  };
  return take_step(*this, closure, {.state_tensors = own_state_of, .unfused = update_all});
}

}  // namespace ddplaunch
