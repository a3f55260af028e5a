#include "worker/model/parameter_registry.h"

#include "worker/comm/collectives.h"
#include "worker/comm/tensor_groups.h"

namespace ddplaunch {
namespace {

ParameterRegistry* active_registry = nullptr;

}  // namespace

ParameterRegistry::~ParameterRegistry() {
  if (active_registry == this) active_registry = nullptr;
}

void ParameterRegistry::activate() { active_registry = this; }

ParameterRegistry& ParameterRegistry::active() {
  static auto* const empty = new ParameterRegistry;  // Static destructors may still use it.
  return active_registry != nullptr ? *active_registry : *empty;
}

ParameterRegistry::Record& ParameterRegistry::record_for(const at::Tensor& parameter) {
  const std::scoped_lock lock(mutex_);
  return records_.try_emplace(id_of(parameter), weak(parameter)).first->second;
}

void ParameterRegistry::add_replicated(const at::Tensor& parameter, Place place) {
  record_for(parameter).place = place;
}

void ParameterRegistry::remove_destroyed_tensors() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(records_, [](const auto& item) { return item.second.tensor.expired(); });
}

std::optional<ParameterRegistry::Place> ParameterRegistry::place_of(
    const at::Tensor& tensor) const {
  const std::scoped_lock lock(mutex_);
  const auto found = records_.find(id_of(tensor));
  return found == records_.end() ? std::nullopt : found->second.place;
}

void ParameterRegistry::mark_as_trained(const at::Tensor& parameter) {
  record_for(parameter).was_trained = true;
}

bool ParameterRegistry::was_trained(const at::Tensor& parameter) const {
  const std::scoped_lock lock(mutex_);
  const auto found = records_.find(id_of(parameter));
  return found != records_.end() && found->second.was_trained;
}

ShardSpec& ParameterRegistry::add_sharded(const at::Tensor& parameter, const ProcessGroup& group,
                                          bool is_fsdp, at::IntArrayRef shape,
                                          const std::string& name) {
  const auto kind = is_fsdp ? ShardGuard::Kind::kFsdpGradient : ShardGuard::Kind::kZeroGradient;
  return record_for(parameter).sharding.emplace(
      group, is_fsdp, shape.vec(),
      ShardRange(c10::multiply_integers(shape), group.rank(), group.size()),
      c10::make_intrusive<ShardGuard>(kind, name));
}

ShardSpec* ParameterRegistry::sharding_of(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  const auto found = records_.find(id_of(tensor));
  if (found == records_.end()) return nullptr;
  std::optional<ShardSpec>& sharding = found->second.sharding;
  return sharding ? &*sharding : nullptr;
}

void ParameterRegistry::add_partitioned(const at::Tensor& parameter, PartitionSpec partition) {
  record_for(parameter).partition = std::move(partition);
}

Layout ParameterRegistry::layout_of_state(const at::Tensor& parameter) const {
  const std::scoped_lock lock(mutex_);
  const auto found = records_.find(id_of(parameter));
  if (found == records_.end()) return {mesh_};
  const auto or_null = [](const auto& spec) { return spec ? &*spec : nullptr; };
  return {mesh_, or_null(found->second.partition), or_null(found->second.sharding)};
}

Layout ParameterRegistry::layout_of(const at::Tensor& tensor) const {
  Layout layout = layout_of_state(tensor);
  if (layout.sharding != nullptr && !layout.sharding->is_fsdp) layout.sharding = nullptr;
  return layout;
}

void broadcast_to_copies(const Tensors& tensors, const ParameterRegistry& registry) {
  const auto copies_of = [&](const at::Tensor& one) { return registry.layout_of(one).copies(); };
  for (const Indices& indices : group_by(tensors, copies_of)) {
    if (const ProcessGroup* copies = copies_of(tensors[indices[0]])) {
      broadcast_from_main(*copies, select(tensors, indices));
    }
  }
}

}  // namespace ddplaunch
