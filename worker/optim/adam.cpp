#include <ATen/ATen.h>
#include <ddplaunch/optim.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>
#include <typeinfo>
#include <utility>

#include "worker/capture/recording.h"
#include "worker/device/transfers.h"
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
  std::vector<std::int64_t*> steps;
};

// The device, and the count of steps so far.
using StepKey = std::pair<c10::DeviceIndex, std::int64_t>;
// The kernels' step counts. All buckets of a step share them, because each costs a launch.
using StepTensors = std::map<StepKey, at::Tensor>;

}  // namespace

// The host counts every step, and the device counts those that it has skipped. The kernel gets the
// difference. That holds only while the same parameters take the steps.
template <class Ours>
struct detail::AdamSteps {
  static constexpr bool kIsAdamW = std::same_as<Ours, AdamW>;
  using Stock = std::conditional_t<kIsAdamW, torch::optim::AdamW, torch::optim::Adam>;
  using Options =
      std::conditional_t<kIsAdamW, torch::optim::AdamWOptions, torch::optim::AdamOptions>;
  using State =
      std::conditional_t<kIsAdamW, torch::optim::AdamWParamState, torch::optim::AdamParamState>;

  static at::Tensor step(Ours& optimizer, const torch::optim::Optimizer::LossClosure& closure,
                         const GradientScaling& scaling) {
    StepTensors steps;
    return take_step(
        optimizer, closure,
        {.state_tensors = state_tensors,
         .unfused = [&] { optimizer.Stock::step(); },
         .fused = [&](const GradientScaling& left) { return fused_calls(optimizer, left, steps); },
         .begin = [&](const at::Tensor& verdict) { count_skip(optimizer, verdict); },
         .constants = constants},
        scaling);
  }

  static void settle(const Ours& optimizer) {
    SkippedSteps& skipped = optimizer.skipped_;
    if (skipped.parameters.empty()) return;
    const std::int64_t count = std::llround(read_number(skipped.count));
    for (TensorId parameter : std::exchange(skipped.parameters, {})) {
      const auto state = optimizer.state().find(parameter);
      if (state != optimizer.state().end()) static_cast<State&>(*state->second).step() -= count;
    }
    skipped.count.zero_();
  }

 private:
  static std::vector<at::Tensor> state_tensors(torch::optim::OptimizerParamState& untyped) {
    const auto& state = static_cast<const State&>(untyped);
    return {state.exp_avg(), state.exp_avg_sq(), state.max_exp_avg_sq()};
  }

  static std::vector<double> constants(const torch::optim::OptimizerOptions& untyped) {
    const auto& options = static_cast<const Options&>(untyped);
    return {std::get<0>(options.betas()), std::get<1>(options.betas()), options.weight_decay(),
            options.eps(), options.amsgrad() ? 1.0 : 0.0};
  }

  static State& state_of(Ours& optimizer, const at::Tensor& parameter, bool amsgrad) {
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

  static void count_skip(Ours& optimizer, const at::Tensor& has_overflowed) {
    std::vector<TensorId> stepping;
    for (const at::Tensor& parameter :
         has_overflowed.defined() ? parameters_of(optimizer) : std::vector<at::Tensor>()) {
      if (parameter.grad().defined()) stepping.push_back(id_of(parameter));
    }
    std::ranges::sort(stepping);
    stepping.erase(std::ranges::unique(stepping).begin(), stepping.end());
    Recording::before_each_step([&optimizer, stepping] {
      if (optimizer.skipped_.parameters == stepping) return;
      settle(optimizer);
      optimizer.skipped_.parameters = stepping;
    });
    if (stepping.empty()) return;
    at::Tensor& count = optimizer.skipped_.count;
    if (!count.defined()) count = at::zeros_like(has_overflowed);
    count.add_(has_overflowed);
    if (Recording* recording = Recording::current()) {
      recording->state["the count of skipped steps"].push_back(count);
    }
  }

  static FusedCalls fused_calls(Ours& optimizer, const GradientScaling& scaling,
                                StepTensors& steps) {
    FusedCalls all;
    for (std::size_t group = 0; group < optimizer.param_groups().size(); ++group) {
      const auto& options = static_cast<const Options&>(optimizer.param_groups()[group].options());
      std::map<std::tuple<std::int64_t, c10::DeviceIndex, at::ScalarType>, AdamCall> calls;
      for (const at::Tensor& parameter : optimizer.param_groups()[group].params()) {
        State& state = state_of(optimizer, parameter, options.amsgrad());
        AdamCall& call = calls[{state.step(), parameter.get_device(), parameter.scalar_type()}];
        call.parameters.push_back(parameter);
        call.gradients.push_back(parameter.grad());
        call.averages.push_back(state.exp_avg());
        call.squares.push_back(state.exp_avg_sq());
        if (options.amsgrad()) call.max_squares.push_back(state.max_exp_avg_sq());
        call.steps.push_back(&state.step());
      }
      for (auto& [key, call] : calls) {
        const at::Tensor step = count_step(optimizer, call, scaling, steps);
        all.push_back(bind_kernel(optimizer, group, std::move(call), step, scaling));
      }
    }
    return all;
  }

  static at::Tensor count_step(Ours& optimizer, const AdamCall& call,
                               const GradientScaling& scaling, StepTensors& steps) {
    const c10::Device device = call.parameters[0].device();
    at::Tensor& step = steps[{device.index(), *call.steps[0]}];
    Recording::before_each_step([counts = call.steps, parameters = call.parameters] {
      for (std::int64_t* count : counts) ++*count;
      std::ranges::for_each(parameters, bump_version);  // The kernel omits this.
    });
    if (step.defined()) return step;
    step =
        Recording::number([first = call.steps[0]] { return static_cast<double>(*first); }, device);
    if (scaling.has_overflowed.defined()) step = step - optimizer.skipped_.count.to(device);
    return step;
  }

  static FusedCall bind_kernel(Ours& optimizer, std::size_t group, AdamCall call,
                               const at::Tensor& step, const GradientScaling& scaling) {
    const auto& options = static_cast<const Options&>(optimizer.param_groups()[group].options());
    const auto kernel = [&options, step, here = scaling.on(step.device())](
                            const FusedCall::Lists& lists, const auto& rate) {
      fused_adam<kIsAdamW>(
          lists[0], lists[1], lists[2], lists[3], lists[4], std::vector(lists[0].size(), step),
          rate, std::get<0>(options.betas()), std::get<1>(options.betas()), options.weight_decay(),
          options.eps(), options.amsgrad(),
          /*maximize=*/false, if_defined(here.divisor), if_defined(here.has_overflowed));
    };
    return {{std::move(call.parameters), std::move(call.gradients), std::move(call.averages),
             std::move(call.squares), std::move(call.max_squares)},
            with_learning_rate(optimizer, group, step.device(), kernel)};
  }
};

using AdamWSteps = detail::AdamSteps<AdamW>;
using PlainAdamSteps = detail::AdamSteps<Adam>;

torch::Tensor AdamW::step(LossClosure closure) { return AdamWSteps::step(*this, closure, {}); }
torch::Tensor Adam::step(LossClosure closure) { return PlainAdamSteps::step(*this, closure, {}); }

void AdamW::save(torch::serialize::OutputArchive& archive) const {
  AdamWSteps::settle(*this);
  warn_if_state_is_sharded(*this);
  torch::optim::AdamW::save(archive);
}

void Adam::save(torch::serialize::OutputArchive& archive) const {
  PlainAdamSteps::settle(*this);
  warn_if_state_is_sharded(*this);
  torch::optim::Adam::save(archive);
}

void AdamW::load(torch::serialize::InputArchive& archive) {
  AdamWSteps::settle(*this);
  torch::optim::AdamW::load(archive);
}

void Adam::load(torch::serialize::InputArchive& archive) {
  PlainAdamSteps::settle(*this);
  torch::optim::Adam::load(archive);
}

bool try_adam_step(torch::optim::Optimizer& optimizer, const GradientScaling& scaling) {
  if (typeid(optimizer) == typeid(AdamW)) {
    AdamWSteps::step(static_cast<AdamW&>(optimizer), nullptr, scaling);
  } else if (typeid(optimizer) == typeid(Adam)) {
    PlainAdamSteps::step(static_cast<Adam&>(optimizer), nullptr, scaling);
  } else {
    return false;
  }
  return true;
}

void settle_skipped_steps(const torch::optim::Optimizer& optimizer) {
  if (const auto* ours = dynamic_cast<const AdamW*>(&optimizer)) AdamWSteps::settle(*ours);
  if (const auto* ours = dynamic_cast<const Adam*>(&optimizer)) PlainAdamSteps::settle(*ours);
}

}  // namespace ddplaunch
