#include "worker/optim/step.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "common/log.h"
#include "worker/comm/collectives.h"
#include "worker/model/parameter_registry.h"

namespace ddplaunch {
namespace {

// Over Gloo and NCCL, two all-gathers of this size are in flight at a time, each with a copy.
constexpr std::size_t kAllGatherBytes = std::size_t{32} << 20U;

struct ZeroParameter {
  at::Tensor parameter;
  const ProcessGroup* group;
  at::Tensor full;
  at::Tensor row_major;  // A copy of `full`, if that has other strides.
  at::Tensor shard;      // A view of `row_major`.
};

void require_sharded_state(const torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
                           const ShardSpec& sharding, const StateTensors& state_tensors) {
  const auto state = optimizer.state().find(id_of(parameter));
  if (state == optimizer.state().end()) return;
  for (const at::Tensor& tensor : state_tensors(*state->second)) {
    if (!tensor.defined() || tensor.sizes() == sharding.shard_shape()) continue;
    throw Error(
        "the optimizer has state for all of {}, which is split among the ranks. Call ctx.replicate "
        "before its first step and before restore(), and load its state from a checkpoint.",
        sharding.name());
  }
}

// Checks and prepares each sharded parameter that has a gradient, and returns those of ZeRO.
std::vector<ZeroParameter> prepare_shards(const torch::optim::Optimizer& optimizer,
                                          const StateTensors& state_tensors) {
  std::vector<ZeroParameter> found;
  std::unordered_set<const ShardSpec*> seen;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      ShardSpec* sharding = ParameterRegistry::active().sharding_of(parameter);
      if (sharding == nullptr || !parameter.grad().defined() || !seen.insert(sharding).second) {
        continue;
      }
      sharding->latest_rate = group.options().get_lr();
      bump_version(parameter);  // Neither an all-gather nor LibTorch's SGD does that.
      if (sharding->is_fsdp) continue;
      require_sharded_state(optimizer, parameter, *sharding, state_tensors);
      parameter.mutable_grad() = sharding->shard_of_gradient(parameter.grad());
      const at::Tensor full = parameter.variable_data();
      const at::Tensor row_major = full.contiguous();
      found.push_back(
          {parameter, &sharding->group, full, row_major, local_shard(sharding->group, row_major)});
    }
  }
  return found;
}

void all_gather_parameters(const std::vector<ZeroParameter>& parameters) {
  std::function<void()> finish_previous = [] {};
  for (auto next = parameters.begin(); next != parameters.end();) {
    const ProcessGroup* group = next->group;
    Tensors shards;
    Tensors full_tensors;
    std::vector<std::int64_t> sizes;
    for (std::size_t bytes = 0;
         next != parameters.end() && next->group == group && bytes < kAllGatherBytes; ++next) {
      shards.push_back(next->shard);
      full_tensors.push_back(next->row_major);
      sizes.push_back(next->full.numel());
      bytes += next->full.nbytes();
    }
    const auto finish = start_all_gather(*group, "an optimizer's all_gather", shards, sizes);
    std::exchange(finish_previous, [finish, full_tensors] { finish(full_tensors); })();
  }
  finish_previous();
  for (const ZeroParameter& zero : parameters) {
    if (!zero.row_major.is_same(zero.full)) zero.full.copy_(zero.row_major);
  }
}

// LibTorch's parameters() lists a tied weight twice, and Python's lists it once. The lists are put
// back afterwards, because torch::load needs them to have their saved lengths.
void with_distinct_parameters(torch::optim::Optimizer& optimizer,
                              const std::function<void()>& work) {
  std::vector<std::pair<Tensors*, Tensors>> shortened;
  const auto at_exit = c10::make_scope_exit([&] {
    for (auto& [list, full_list] : shortened) *list = std::move(full_list);
  });
  ska::flat_hash_set<TensorId> seen;
  for (auto& group : optimizer.param_groups()) {
    Tensors distinct;
    for (const at::Tensor& parameter : group.params()) {
      if (seen.insert(id_of(parameter)).second) distinct.push_back(parameter);
    }
    if (distinct.size() == group.params().size()) continue;
    shortened.emplace_back(&group.params(), std::exchange(group.params(), std::move(distinct)));
  }
  work();
}

}  // namespace

void warn_if_state_is_sharded(const torch::optim::Optimizer& optimizer) {
  static bool has_warned = false;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      const ShardSpec* sharding = ParameterRegistry::active().sharding_of(parameter);
      if (sharding == nullptr || sharding->group.size() == 1 || std::exchange(has_warned, true))
        continue;
      log_warning(fmt::format(
          "torch::save writes only rank {}'s shard of the optimizer's state for {}. To save all of "
          "it, track the optimizer with ctx.checkpoints.",
          sharding->group.rank(), sharding->name()));
    }
  }
}

at::Tensor take_step(torch::optim::Optimizer& optimizer,
                     const torch::optim::Optimizer::LossClosure& closure,
                     const StateTensors& state_tensors, const std::function<void()>& update) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode with_gradients(true);
    loss = closure();
  }
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      ParameterRegistry::active().unreduced.require_reduced(parameter);
    }
  }
  const at::NoGradGuard no_grad;
  const BypassShardGuards gradients_match_parameters;
  // Each ZeRO parameter becomes its shard, so any update changes and keeps state for only that.
  const std::vector<ZeroParameter> sharded = prepare_shards(optimizer, state_tensors);
  for (const ZeroParameter& zero : sharded) swap_in_data(zero.parameter, zero.shard);
  const auto at_exit = c10::make_scope_exit([&] {
    for (const ZeroParameter& zero : sharded) swap_in_data(zero.parameter, zero.full);
  });
  with_distinct_parameters(optimizer, update);
  all_gather_parameters(sharded);
  at::autocast::clear_cache();  // It holds casts of the old weights.
  return loss;
}

bool can_fuse(const torch::optim::Optimizer& optimizer, const StateTensors& state_tensors) {
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      // CUDA's kernels need equal strides even along a dimension of size 1.
      const auto agrees = [&](const at::Tensor& tensor) {
        return !tensor.defined() ||
               (has_same_layout(tensor, parameter) &&
                (!parameter.is_cuda() || tensor.strides() == parameter.strides()));
      };
      const auto state = optimizer.state().find(id_of(parameter));
      const bool is_fusable = (parameter.is_cpu() || parameter.is_cuda()) &&
                              parameter.is_floating_point() && parameter.layout() == at::kStrided &&
                              parameter.is_non_overlapping_and_dense() &&
                              agrees(parameter.grad()) &&
                              (state == optimizer.state().end() ||
                               std::ranges::all_of(state_tensors(*state->second), agrees));
      if (!is_fusable) return false;
    }
  }
  return true;
}

}  // namespace ddplaunch
