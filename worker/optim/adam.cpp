#include <ATen/ATen.h>
#include <ddplaunch/optim.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "worker/optim/step.h"

namespace ddplaunch {
namespace {

// The arguments of one kernel call, for parameters of one device, dtype and step count.
struct AdamCall {
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> averages;
  std::vector<at::Tensor> squares;
  std::vector<at::Tensor> max_squares;
};

template <class State>
std::vector<at::Tensor> state_tensors(torch::optim::OptimizerParamState& untyped) {
  const auto& state = static_cast<const State&>(untyped);
  return {state.exp_avg(), state.exp_avg_sq(), state.max_exp_avg_sq()};
}

template <class State>
State& state_of(torch::optim::Optimizer& optimizer, const at::Tensor& parameter, bool amsgrad) {
  auto& slot = optimizer.state()[id_of(parameter)];
  if (!slot) slot = std::make_unique<State>();
  auto& state = static_cast<State&>(*slot);
  const auto start_at_zero = [&](at::Tensor& moment) {
    if (!moment.defined()) moment = at::zeros_like(parameter);
  };
  start_at_zero(state.exp_avg());
  start_at_zero(state.exp_avg_sq());
  if (amsgrad) start_at_zero(state.max_exp_avg_sq());
  return state;
}

template <class Options, class State, class Kernel>
void fused_step(torch::optim::Optimizer& optimizer, Kernel kernel) {
  for (auto& group : optimizer.param_groups()) {
    const auto& options = static_cast<const Options&>(group.options());
    std::map<std::tuple<std::int64_t, c10::DeviceIndex, at::ScalarType>, AdamCall> calls;
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      auto& state = state_of<State>(optimizer, parameter, options.amsgrad());
      AdamCall& call = calls[{++state.step(), parameter.get_device(), parameter.scalar_type()}];
      call.parameters.push_back(parameter);
      call.gradients.push_back(parameter.grad());
      call.averages.push_back(state.exp_avg());
      call.squares.push_back(state.exp_avg_sq());
      if (options.amsgrad()) call.max_squares.push_back(state.max_exp_avg_sq());
    }
    for (const auto& [key, call] : calls) {
      const at::Tensor step =
          at::full({}, std::get<0>(key), call.parameters[0].options().dtype(at::kFloat));
      kernel(call.parameters, call.gradients, call.averages, call.squares, call.max_squares,
             std::vector(call.parameters.size(), step), options.lr(), std::get<0>(options.betas()),
             std::get<1>(options.betas()), options.weight_decay(), options.eps(), options.amsgrad(),
             /*maximize=*/false);
      std::ranges::for_each(call.parameters, bump_version);  // The kernel omits this.
    }
  }
}

template <class Options, class State, class Stock, class Kernel>
at::Tensor adam_step(Stock& optimizer, const torch::optim::Optimizer::LossClosure& closure,
                     Kernel kernel) {
  return take_step(optimizer, closure, state_tensors<State>, [&] {
    if (can_fuse(optimizer, state_tensors<State>)) {
      fused_step<Options, State>(optimizer, kernel);
    } else {
      optimizer.Stock::step();
    }
  });
}

}  // namespace

torch::Tensor AdamW::step(LossClosure closure) {
  return adam_step<torch::optim::AdamWOptions, torch::optim::AdamWParamState, torch::optim::AdamW>(
      *this, closure, kFusedAdamW);
}

void AdamW::save(torch::serialize::OutputArchive& archive) const {
  warn_if_state_is_sharded(*this);
  torch::optim::AdamW::save(archive);
}

void Adam::save(torch::serialize::OutputArchive& archive) const {
  warn_if_state_is_sharded(*this);
  torch::optim::Adam::save(archive);
}

torch::Tensor Adam::step(LossClosure closure) {
  return adam_step<torch::optim::AdamOptions, torch::optim::AdamParamState, torch::optim::Adam>(
      *this, closure, kFusedAdam);
}

}  // namespace ddplaunch
