#include <ATen/ATen.h>
#include <ddplaunch/optim.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <typeinfo>

#include "worker/capture/recording.h"
#include "worker/optim/step.h"

namespace ddplaunch {
namespace {

using torch::optim::SGDParamState;

// The arguments of one kernel call.
struct SgdCall {
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> momenta;
};

std::vector<at::Tensor> momentum_of(torch::optim::OptimizerParamState& state) {
  return {static_cast<const SGDParamState&>(state).momentum_buffer()};
}

// In LibTorch 2.10 the CPU's kernel leaves most 16-bit values as they were.
bool has_16_bits_on_the_cpu(const torch::optim::OptimizerParamGroup& group) {
  return std::ranges::any_of(group.params(), [](const at::Tensor& parameter) {
    return parameter.is_cpu() && parameter.element_size() == 2;
  });
}

void add_fused_calls(torch::optim::Optimizer& optimizer, std::size_t number,
                     const GradientScaling& scaling, FusedCalls& all) {
  const torch::optim::OptimizerParamGroup& group = optimizer.param_groups()[number];
  const auto& options = static_cast<const torch::optim::SGDOptions&>(group.options());
  std::map<std::tuple<bool, c10::DeviceIndex, at::ScalarType>, SgdCall> calls;
  for (const at::Tensor& parameter : group.params()) {
    at::Tensor momentum;
    bool is_first_step = false;
    if (options.momentum() != 0) {
      auto& slot = optimizer.state()[id_of(parameter)];
      if (!slot) slot = std::make_unique<SGDParamState>();
      at::Tensor& buffer = static_cast<SGDParamState&>(*slot).momentum_buffer();
      is_first_step = !buffer.defined();
      if (is_first_step) buffer = at::zeros_like(parameter);
      momentum = buffer;
    }
    SgdCall& call = calls[{is_first_step, parameter.get_device(), parameter.scalar_type()}];
    call.parameters.push_back(parameter);
    call.gradients.push_back(parameter.grad());
    if (momentum.defined()) call.momenta.push_back(momentum);
  }
  for (const auto& [key, call] : calls) {
    const c10::Device device = call.parameters[0].device();
    const auto kernel = [&options, is_first_step = std::get<0>(key), here = scaling.on(device)](
                            const FusedCall::Lists& lists, const auto& rate) {
      kFusedSgd(lists[0], lists[1], lists[2], options.weight_decay(), options.momentum(), rate,
                options.dampening(), options.nesterov(),
                /*maximize=*/false, is_first_step, if_defined(here.divisor),
                if_defined(here.has_overflowed));
    };
    all.push_back({{call.parameters, call.gradients, call.momenta},
                   with_learning_rate(optimizer, number, device, kernel)});
    Recording::before_each_step([parameters = call.parameters] {
      std::ranges::for_each(parameters, bump_version);  // The kernel omits this.
    });
  }
}

// A first step ignores the dampening, so the host must know whether that step was skipped.
bool has_first_step_with_dampening(const torch::optim::Optimizer& optimizer) {
  return std::ranges::any_of(optimizer.param_groups(), [&](const auto& group) {
    const auto& options = static_cast<const torch::optim::SGDOptions&>(group.options());
    return options.dampening() != 0 && options.momentum() != 0 &&
           std::ranges::any_of(group.params(), [&](const at::Tensor& parameter) {
             return parameter.grad().defined() && optimizer.state().count(id_of(parameter)) == 0;
           });
  });
}

std::vector<double> sgd_constants(const torch::optim::OptimizerOptions& untyped) {
  const auto& options = static_cast<const torch::optim::SGDOptions&>(untyped);
  return {options.weight_decay(), options.momentum(), options.dampening(),
          options.nesterov() ? 1.0 : 0.0};
}

// LibTorch cannot add a dense tensor to a sparse one. Checkpoints of version 0.3 restore sparse
// momentum as dense, and an embedding's gradient may be dense in some steps.
void match_sparse_momentum(torch::optim::Optimizer& optimizer) {
  for (const auto& group : optimizer.param_groups()) {
    const bool is_nesterov =
        static_cast<const torch::optim::SGDOptions&>(group.options()).nesterov();
    for (const at::Tensor& parameter : group.params()) {
      const auto state = optimizer.state().find(id_of(parameter));
      if (state == optimizer.state().end() || !parameter.grad().defined()) continue;
      at::Tensor& momentum = static_cast<SGDParamState&>(*state->second).momentum_buffer();
      if (!momentum.defined() || momentum.is_sparse() == parameter.grad().is_sparse()) continue;
      if (momentum.is_sparse() || is_nesterov) {
        momentum = momentum.is_sparse() ? momentum.to_dense() : momentum.to_sparse(1);
      }
    }
  }
}

UpdateRule rule_of(SGD& optimizer) {
  return {.state_tensors = momentum_of,
          .unfused =
              [&optimizer] {
                match_sparse_momentum(optimizer);
                optimizer.torch::optim::SGD::step();
              },
          .fused =
              [&optimizer](const GradientScaling& scaling) {
                FusedCalls all;
                for (std::size_t group = 0; group < optimizer.param_groups().size(); ++group) {
                  add_fused_calls(optimizer, group, scaling, all);
                }
                return all;
              },
          .can_fuse =
              [&optimizer] {
                return std::ranges::none_of(optimizer.param_groups(), has_16_bits_on_the_cpu);
              },
          .can_skip_on_device = [&optimizer] { return !has_first_step_with_dampening(optimizer); },
          .constants = sgd_constants};
}

}  // namespace

torch::Tensor SGD::step(LossClosure closure) { return take_step(*this, closure, rule_of(*this)); }

bool try_sgd_step(torch::optim::Optimizer& optimizer, const GradientScaling& scaling) {
  if (typeid(optimizer) != typeid(SGD)) return false;
  take_step(optimizer, nullptr, rule_of(static_cast<SGD&>(optimizer)), scaling);
  return true;
}

void SGD::save(torch::serialize::OutputArchive& archive) const {
  warn_if_state_is_sharded(*this);
  torch::optim::SGD::save(archive);
}

}  // namespace ddplaunch
