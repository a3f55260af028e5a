#include "worker/checkpoint/optimizer_kinds.h"

#include <c10/util/Type.h>
#include <ddplaunch/optim.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <array>

#include "common/error.h"
#include "worker/optim/elementwise.h"

namespace ddplaunch {
namespace {

namespace optim = torch::optim;

template <class Options>
  requires std::same_as<Options, optim::AdamOptions> || std::same_as<Options, optim::AdamWOptions>
OptimizerFields fields_of(Options& options) {
  return {{"lr", &options.lr()},
          {"beta1", &std::get<0>(options.betas())},
          {"beta2", &std::get<1>(options.betas())},
          {"eps", &options.eps()},
          {"weight_decay", &options.weight_decay()},
          {"amsgrad", &options.amsgrad()}};
}

template <class Moments>
  requires std::same_as<Moments, optim::AdamParamState> ||
           std::same_as<Moments, optim::AdamWParamState>
OptimizerFields fields_of(Moments& state) {
  return {{"step", &state.step()},
          {"exp_avg", &state.exp_avg()},
          {"exp_avg_sq", &state.exp_avg_sq()},
          {"max_exp_avg_sq", &state.max_exp_avg_sq()}};
}

OptimizerFields fields_of(optim::SGDOptions& options) {
  return {{"lr", &options.lr()},
          {"momentum", &options.momentum()},
          {"dampening", &options.dampening()},
          {"weight_decay", &options.weight_decay()},
          {"nesterov", &options.nesterov()}};
}

OptimizerFields fields_of(optim::SGDParamState& state) {
  return {{"momentum_buffer", &state.momentum_buffer()}};
}

OptimizerFields fields_of(optim::RMSpropOptions& options) {
  return {{"lr", &options.lr()},
          {"alpha", &options.alpha()},
          {"eps", &options.eps()},
          {"weight_decay", &options.weight_decay()},
          {"momentum", &options.momentum()},
          {"centered", &options.centered()}};
}

OptimizerFields fields_of(optim::RMSpropParamState& state) {
  return {{"step", &state.step()},
          {"square_avg", &state.square_avg()},
          {"momentum_buffer", &state.momentum_buffer()},
          {"grad_avg", &state.grad_avg()}};
}

OptimizerFields fields_of(optim::AdagradOptions& options) {
  return {{"lr", &options.lr()},
          {"lr_decay", &options.lr_decay()},
          {"weight_decay", &options.weight_decay()},
          {"initial_accumulator_value", &options.initial_accumulator_value()},
          {"eps", &options.eps()}};
}

OptimizerFields fields_of(optim::AdagradParamState& state) {
  return {{"step", &state.step()}, {"sum", &state.sum()}};
}

OptimizerFields fields_of(ElementwiseOptions& options) { return {{"lr", &options.lr}}; }

OptimizerFields fields_of(ElementwiseState& state) {
  auto& [first, second, third, fourth] = state.tensors;
  return {{"step", &state.step},
          {"state_0", &first},
          {"state_1", &second},
          {"state_2", &third},
          {"state_3", &fourth}};
}

template <class Optimizer, class Options, class ParamState>
OptimizerKind optimizer_kind(const char* name) {
  return {
      .name = name,
      .includes = [](const auto& any) { return dynamic_cast<const Optimizer*>(&any) != nullptr; },
      .options = [](auto& any) { return fields_of(dynamic_cast<Options&>(any)); },
      .state = [](auto& any) { return fields_of(dynamic_cast<ParamState&>(any)); },
      .new_state = []() -> std::unique_ptr<optim::OptimizerParamState> {
        return std::make_unique<ParamState>();
      }};
}

}  // namespace

const OptimizerKind& kind_of(const optim::Optimizer& optimizer) {
  static const std::array kinds{
      optimizer_kind<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>("AdamW"),
      optimizer_kind<optim::Adam, optim::AdamOptions, optim::AdamParamState>("Adam"),
      optimizer_kind<optim::SGD, optim::SGDOptions, optim::SGDParamState>("SGD"),
      optimizer_kind<optim::RMSprop, optim::RMSpropOptions, optim::RMSpropParamState>("RMSprop"),
      optimizer_kind<optim::Adagrad, optim::AdagradOptions, optim::AdagradParamState>("Adagrad"),
      optimizer_kind<ElementwiseOptimizer, ElementwiseOptions, ElementwiseState>("Elementwise")};
  for (const OptimizerKind& kind : kinds) {
    if (kind.includes(optimizer)) return kind;
  }
  throw Error(
      "its class is {}, and only the state of AdamW, Adam, SGD, RMSprop and Adagrad is known. "
      "Write it as a ddplaunch::ElementwiseOptimizer, or track it with a save and a load function.",
      c10::demangle(typeid(optimizer).name()));
}

}  // namespace ddplaunch
