#include "worker/optim/step.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <utility>

#include "common/log.h"
#include "worker/capture/recording.h"
#include "worker/device/transfers.h"
#include "worker/optim/zero.h"
#include "worker/parallel/clip.h"

namespace ddplaunch {
namespace {

using torch::optim::Optimizer;

// Runs `work` while the groups hold only the chosen parameters that have gradients, if there are
// any. LibTorch's parameters() lists a tied weight twice, and Python's lists it once.
void with_only(Optimizer& optimizer, const ZeroShards::IsInBucket& is_chosen,
               const std::function<void()>& work) {
  std::vector<Tensors> full_lists;
  const auto at_exit = c10::make_scope_exit([&] {
    for (std::size_t group = 0; group < full_lists.size(); ++group) {
      optimizer.param_groups()[group].params() = std::move(full_lists[group]);
    }
  });
  ska::flat_hash_set<TensorId> seen;
  for (auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : full_lists.emplace_back(std::exchange(group.params(), {}))) {
      if (parameter.grad().defined() && is_chosen(parameter) &&
          seen.insert(id_of(parameter)).second) {
        group.params().push_back(parameter);
      }
    }
  }
  if (!seen.empty()) work();
}

// LibTorch's fused kernels read a parameter, its gradient and its state as flat arrays, and do not
// check that the layouts agree.
bool have_fusable_layouts(const Optimizer& optimizer, const StateTensors& state_tensors) {
  return std::ranges::all_of(parameters_of(optimizer), [&](const at::Tensor& parameter) {
    if (!parameter.grad().defined()) return true;
    // CUDA's kernels need equal strides even along a dimension of size 1.
    const auto agrees = [&](const at::Tensor& tensor) {
      return !tensor.defined() ||
             (has_same_layout(tensor, parameter) &&
              (!parameter.is_cuda() || tensor.strides() == parameter.strides()));
    };
    const auto state = optimizer.state().find(id_of(parameter));
    return has_fused_optimizers(parameter.device()) && parameter.is_floating_point() &&
           parameter.layout() == at::kStrided && parameter.is_non_overlapping_and_dense() &&
           agrees(parameter.grad()) &&
           (state == optimizer.state().end() ||
            std::ranges::all_of(state_tensors(*state->second), agrees));
  });
}

bool has_overflowed_by_now(const GradientScaling& scaling) {
  return scaling.has_overflowed.defined() && read_number(scaling.has_overflowed) != 0;
}

// All that a captured step of the optimizer depends on. It holds the tensors, so that their ids
// cannot pass to others.
struct OptimizerShape {
  OptimizerShape(const Optimizer& optimizer, const UpdateRule& rule) {
    for (const auto& group : optimizer.param_groups()) {
      constants.push_back(rule.constants(group.options()));
      for (const at::Tensor& parameter : group.params()) {
        tensors.push_back(parameter);
        const auto state = optimizer.state().find(id_of(parameter));
        if (state == optimizer.state().end()) continue;
        states.push_back(state->second.get());
        std::ranges::copy(rule.state_tensors(*state->second), std::back_inserter(tensors));
      }
    }
  }

  bool operator==(const OptimizerShape& other) const {
    return constants == other.constants && states == other.states &&
           std::ranges::equal(tensors, other.tensors, {}, id_of, id_of);
  }

  std::vector<std::vector<double>> constants;
  std::vector<const void*> states;
  Tensors tensors;
};

void describe_for_replays(Optimizer& optimizer, const UpdateRule& rule, Recording& recording) {
  recording.trace().add("an optimizer's step");
  const UpdateRule lasting{
      .state_tensors = rule.state_tensors, .unfused = {}, .constants = rule.constants};
  recording.add_guard("an optimizer's state, or an option other than its rate, has kept changing",
                      [&optimizer, lasting, shape = OptimizerShape(optimizer, rule)] {
                        return shape == OptimizerShape(optimizer, lasting);
                      });
  // NOLINTNEXTLINE(modernize-loop-convert): a group moves when the trainer adds another.
  for (std::size_t group = 0; group < optimizer.param_groups().size(); ++group) {
    recording.learning_rates.emplace_back(
        [&optimizer, group] { return optimizer.param_groups().at(group).options().get_lr(); });
  }
  for (const at::Tensor& parameter : parameters_of(optimizer)) {
    if (!parameter.grad().defined()) continue;
    recording.state["the parameters"].push_back(parameter);
    const auto state = optimizer.state().find(id_of(parameter));
    if (state == optimizer.state().end()) continue;
    int number = 0;
    for (const at::Tensor& tensor : rule.state_tensors(*state->second)) {
      const std::string name = fmt::format("the optimizer's state {}", ++number);
      if (tensor.defined()) recording.state[name].push_back(tensor);
    }
  }
}

void update_parameters(Optimizer& optimizer, const UpdateRule& rule, GradientScaling scaling) {
  const ZeroShards shards(optimizer, rule.state_tensors);
  const bool is_fused = rule.fused && (!rule.can_fuse || rule.can_fuse()) &&
                        have_fusable_layouts(optimizer, rule.state_tensors);
  if (!is_fused) {
    refuse_in_captured_step(
        "its optimizer's step is not fused",
        "Use ddplaunch::AdamW, Adam or SGD with dense gradients, or step after the function.");
  }
  const at::Tensor& verdict = scaling.has_overflowed;
  if (verdict.defined() &&
      (!is_fused || verdict.is_cpu() || (rule.can_skip_on_device && !rule.can_skip_on_device()))) {
    if (has_overflowed_by_now(scaling)) return;
    scaling.has_overflowed.reset();
  }
  if (!is_fused && scaling.divisor.defined()) {
    scale_gradients(parameters_of(optimizer), scaling.divisor.reciprocal());
  }
  if (rule.begin) rule.begin(scaling.has_overflowed);
  shards.update_and_gather([&](const ZeroShards::IsInBucket& is_in_bucket) {
    FusedCalls calls;
    with_only(optimizer, is_in_bucket, [&] {
      if (is_fused) {
        calls = rule.fused(scaling);
      } else {
        rule.unfused();
      }
    });
    return calls;
  });
}

}  // namespace

GradientScaling GradientScaling::on(c10::Device device) const {
  return {divisor.defined() ? divisor.to(device) : divisor,
          has_overflowed.defined() ? has_overflowed.to(device) : has_overflowed};
}

std::vector<at::Tensor> parameters_of(const Optimizer& optimizer) {
  Tensors parameters;
  for (const auto& group : optimizer.param_groups()) {
    parameters.insert(parameters.end(), group.params().begin(), group.params().end());
  }
  return parameters;
}

void warn_if_state_is_sharded(const Optimizer& optimizer) {
  static bool has_warned = false;
  for (const at::Tensor& parameter : parameters_of(optimizer)) {
    const Layout layout = ParameterRegistry::active().layout_of_state(parameter);
    const auto [mesh, partition, sharding] = layout;
    const bool is_part =
        partition != nullptr || (sharding != nullptr && sharding->group.size() > 1);
    if (!is_part || std::exchange(has_warned, true)) continue;
    log_warning(fmt::format(
        "torch::save writes only rank {}'s shard of the optimizer's state for {}. To save all of "
        "it, track the optimizer with ctx.checkpoints.",
        mesh->world().rank(), layout.name()));
  }
}

at::Tensor learning_rate_on(Optimizer& optimizer, std::size_t group, c10::Device device) {
  if (Recording::current() == nullptr || device.is_cpu()) return {};
  return Recording::number(
      [&optimizer, group] { return optimizer.param_groups()[group].options().get_lr(); }, device);
}

at::Tensor take_step(Optimizer& optimizer, const Optimizer::LossClosure& closure,
                     const UpdateRule& rule, const GradientScaling& scaling) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode with_gradients(true);
    loss = closure();
  }
  const Recording::Untraced our_own_work;
  for (const at::Tensor& parameter : parameters_of(optimizer)) {
    ParameterRegistry::active().unreduced.require_reduced(parameter);
  }
  const at::NoGradGuard no_grad;
  const BypassShardGuards gradients_match_parameters;
  update_parameters(optimizer, rule, scaling);
  if (Recording* recording = Recording::current()) {
    describe_for_replays(optimizer, rule, *recording);
  }
  at::autocast::clear_cache();  // It holds casts of the old weights.
  return loss;
}

void step_scaled(Optimizer& optimizer, const GradientScaling& scaling) {
  if (try_adam_step(optimizer, scaling) || try_sgd_step(optimizer, scaling)) return;
  refuse_in_captured_step("its optimizer is not exactly a ddplaunch::AdamW, Adam or SGD",
                          "Use one of those, or take the step after the function.");
  if (has_overflowed_by_now(scaling)) return;
  if (scaling.divisor.defined()) {
    scale_gradients(parameters_of(optimizer), scaling.divisor.reciprocal());
  }
  optimizer.step();
}

}  // namespace ddplaunch
