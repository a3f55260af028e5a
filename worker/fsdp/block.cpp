#include "worker/fsdp/block.h"

#include <ATen/autocast_mode.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "common/log.h"
#include "worker/comm/collectives.h"

namespace ddplaunch {
namespace {

// No graph has saved a weight at this version, so autograd throws before it reads freed memory.
constexpr std::int64_t kVersionWhileFreed = std::numeric_limits<std::int32_t>::max();

void require_shardable(const at::Tensor& weight, const std::string& name,
                       const ParameterRegistry& registry) {
  if (const ShardGuard* guard = guard_of(weight)) {
    throw Error(
        "{} is also {}, but a weight cannot be tied across sharded blocks. Put both of its users "
        "in one block, or leave both out of Sharded.",
        name, guard->name);
  }
  if (const ShardSpec* sharding = registry.layout_of(weight).sharding) {
    throw Error("{} is sharded already, as {}. Do not put one Sharded inside another.", name,
                sharding->name());
  }
  if (weight.layout() != at::kStrided || !weight.is_leaf()) {
    throw Error("{} is sparse, or computed from another tensor. Register a dense leaf.", name);
  }
}

}  // namespace

void warn_of_hook(const ProcessGroup& group, const std::string& parameter) {
  static bool has_warned = false;
  if (!group.is_main() || std::exchange(has_warned, true)) return;
  log_warning(
      fmt::format("{} has a hook, but no hook sees the gradient of a sharded weight. Change the "
                  "shard's .grad() after ctx.backward instead.",
                  parameter));
}

FsdpBlock::FsdpBlock(const torch::nn::Module& block, const DeviceMesh& mesh,
                     ParameterRegistry& registry, std::int64_t number)
    : group_(mesh.shard()), number_(number), name_(fmt::format("sharded block {}", number)) {
  std::vector<std::string> facts;
  Tensors full_tensors;
  for (const auto& [names, tensor, is_parameter, sparse_gradient] : tensors_of(block)) {
    if (!is_parameter) continue;
    const auto name = fmt::format("parameter '{}' of {} ({})", names[0], name_, block.name());
    require_shardable(tensor, name, registry);
    facts.push_back(fmt::format("parameter '{}' ({} {})", names[0], toString(tensor.scalar_type()),
                                registry.layout_of(tensor).full_shape(tensor).vec()));
    full_tensors.push_back(tensor.variable_data());
    weights_.push_back(
        {tensor, c10::make_intrusive<ShardGuard>(ShardGuard::Kind::kFreedWeight, name)});
  }
  require_same_as_main(mesh.world(), facts, name_,
                       "Build the same blocks on every rank, in one order.");
  shards_ = scatter_from_main(group_, full_tensors);

  for (std::size_t index = 0; index < weights_.size(); ++index) {
    Weight& weight = weights_[index];
    const at::Tensor& full = weight.tensor;
    const at::Tensor& shard = shards_[index];
    weight.sharding =
        &registry.add_sharded(shard, group_, /*is_fsdp=*/true, full.sizes(), weight.guard->name);
    if (const PartitionSpec* partition = registry.layout_of(full).partition) {
      registry.add_partitioned(shard, *partition);
    }
    shard.set_data(weight.sharding->as_shard(shard));
    shard.requires_grad_(full.requires_grad());
    if (has_gradient_hooks(full)) warn_of_hook(group_, weight.guard->name);
    stop_sharing_version(full);
    follow_shard(index);
  }
  broadcast_to_copies(shards_, registry);
  reshard();
}

const at::Tensor& FsdpBlock::shard_for(const at::Tensor& weight) const {
  const auto found = std::ranges::find_if(
      weights_, [&](const Weight& listed) { return listed.tensor.is_same(weight); });
  return shards_.at(static_cast<std::size_t>(found - weights_.begin()));
}

// Module::to() can change a shard's device or dtype without telling us.
void FsdpBlock::follow_shard(std::size_t index) {
  Weight& weight = weights_[index];
  const at::Tensor& shard = shards_[index];
  if (!weight.by_dtype.empty() && weight.of_shard.device() == shard.device() &&
      weight.of_shard.dtype() == shard.dtype()) {
    return;
  }
  weight.by_dtype.clear();
  weight.of_shard = shard.options();
  full_in(index, shard.scalar_type());
  ++weight.moves;
}

const FsdpBlock::Full& FsdpBlock::full_in(std::size_t index, at::ScalarType dtype) {
  Weight& weight = weights_[index];
  Full& full = weight.by_dtype[dtype];
  if (full.unsharded.defined()) return full;
  const c10::InferenceMode usable_in_graphs(false);
  full.unsharded = tensor_without_memory(weight.tensor.sizes(), weight.of_shard.dtype(dtype));
  full.freed = with_guard(full.unsharded, weight.guard);
  return full;
}

at::ScalarType FsdpBlock::precision_now() const {
  if (weights_.empty() || !weights_[0].sharding->gathers_16_bit) return at::kFloat;
  const c10::DeviceType type = shards_[0].device().type();
  return at::autocast::is_autocast_enabled(type) ? at::autocast::get_autocast_dtype(type)
                                                 : at::kFloat;
}

// Vectors are small, and norms need theirs in float.
at::ScalarType FsdpBlock::dtype_for(std::size_t index, at::ScalarType precision) const {
  const at::ScalarType own = shards_[index].scalar_type();
  return own == at::kFloat && shape(index).size() > 1 ? precision : own;
}

// A weight has its shard's version, so a graph throws as usual if it saved a weight before a step.
std::int64_t FsdpBlock::version(std::size_t index) const {
  return version_of(shards_[index]) + weights_[index].moves;
}

std::int64_t FsdpBlock::revision() {
  std::int64_t sum = 0;
  for (std::size_t index = 0; index < weights_.size(); ++index) {
    follow_shard(index);
    // torch::optim::SGD increments no version, but it cannot step without using the gradient.
    sum += version(index) + weights_[index].sharding->gradient_guard->uses;
  }
  return sum;
}

PendingAllGather FsdpBlock::start_all_gather(at::ScalarType precision) {
  Tensors shards;
  Tensors masters;
  Tensors casts;
  std::vector<std::int64_t> sizes;
  for (std::size_t index = 0; index < weights_.size(); ++index) {
    at::Tensor& shard = shards.emplace_back(shards_[index].variable_data().view(-1));
    sizes.push_back(weights_[index].tensor.numel());
    if (dtype_for(index, precision) == shard.scalar_type()) continue;
    masters.push_back(shard);
    shard = casts.emplace_back(at::empty_like(shard, precision));
  }
  if (!casts.empty()) kForeachCopy(casts, masters);
  return ddplaunch::start_all_gather(group_, name_ + "'s all_gather", shards, sizes);
}

void FsdpBlock::unshard(const PendingAllGather& all_gather, const NodePtr& reduce_node,
                        at::ScalarType precision) {
  Tensors full_tensors;
  for (std::size_t index = 0; index < weights_.size(); ++index) {
    follow_shard(index);
    allocate_memory(
        full_tensors.emplace_back(full_in(index, dtype_for(index, precision)).unsharded));
  }
  all_gather(full_tensors);

  for (std::size_t index = 0; index < weights_.size(); ++index) {
    const at::Tensor& weight = weights_[index].tensor;
    swap_in_data(weight, full_tensors[index]);
    set_version(weight, version(index));
    if (reduce_node && reduce_node->next_edge(index).is_valid()) {
      send_gradient_to(weight, reduce_node, index);
    }
  }
}

void FsdpBlock::require_unchanged() const {
  for (std::size_t index = 0; index < weights_.size(); ++index) {
    if (version_of(weights_[index].tensor) == version(index)) continue;
    throw Error(
        "{} was changed by the block's forward, as by an Embedding's max_norm, and only a copy is "
        "there to change. Leave that layer out of Sharded.",
        weights_[index].guard->name);
  }
}

bool FsdpBlock::shares_memory_with(const at::Tensor& tensor) const {
  return tensor.has_storage() && std::ranges::any_of(weights_, [&](const Weight& weight) {
           return weight.tensor.is_alias_of(tensor);
         });
}

void FsdpBlock::reshard() {
  for (const Weight& weight : weights_) {
    remove_from_graph(weight.tensor);
    swap_in_data(weight.tensor, weight.by_dtype.at(weight.of_shard.dtype().toScalarType()).freed);
    set_version(weight.tensor, kVersionWhileFreed);
    for (const auto& [dtype, full] : weight.by_dtype) free_memory(full.freed);
  }
}

}  // namespace ddplaunch
