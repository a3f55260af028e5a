#include "worker/parallel/replica.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <unordered_set>
#include <utility>

#include "worker/autograd/graph.h"
#include "worker/comm/collectives.h"

namespace ddplaunch {
namespace {

constexpr std::array kNonFiniteNames{"kStop", "kSkip", "kIgnore"};

// The strides matter, because a bucket holds each gradient in its parameter's memory order.
std::string fact_about(const char* kind, const NamedTensor& named, const Layout& layout,
                       const std::vector<c10::Device>& devices) {
  const at::Tensor& tensor = named.tensor;
  std::string fact = fmt::format("{} '{}' ({} {}", kind, named.name(),
                                 toString(tensor.scalar_type()), layout.full_shape(tensor).vec());
  if (layout.partition != nullptr) fact += ", tensor-parallel";
  if (layout.sharding != nullptr) fact += ", sharded";
  if (tensor.layout() == at::kStrided && !tensor.is_contiguous()) {
    fact += fmt::format(", strides {}", tensor.strides().vec());
  }
  if (!tensor.is_cpu()) {
    const auto place = std::ranges::find(devices, tensor.device()) - devices.begin();
    fact += place == 0 ? ", on ctx.device()" : fmt::format(", on extra device {}", place);
  }
  if (named.sparse_gradient) fact += ", sparse";
  return fact + (tensor.requires_grad() ? ", trainable)" : ")");
}

}  // namespace

Replica::Replica(Model model, const ReplicaOptions& options, World& world,
                 ParameterRegistry& registry)
    : model_(std::move(model)), options_(options), group_(world.group()), registry_(registry) {
  require_no_tie_to_a_block();
  const auto move_to = std::exchange(model_.move_to, {});
  if (options_.move) move_to(group_.device());
  require_same_model_as_main(/*with_buffers=*/true);
  if (const auto devices = devices_in_use(); devices != group_.devices()) {
    world.claim_devices(devices);
  }

  Tensors weights;
  parameters_.reserve(model_.parameters.size());
  for (const NamedTensor& named : model_.parameters) {
    parameters_.emplace_back(named, model_.name, options, world.use_mesh().shard(), registry);
    if (!parameters_.back().is_fsdp()) weights.push_back(named.tensor);
  }
  broadcast_to_copies(weights, registry);
  buffer_sync_.broadcast(/*compare_shapes=*/true);
  trainable_ = trainable_now();
  registry.buffers[this] = {model_.buffers, options.buffers == Buffers::kLocal};
}

void Replica::require_no_tie_to_a_block() const {
  for (const NamedTensor& named : model_.parameters) {
    const ShardGuard* guard = guard_of(named.tensor);
    if (guard == nullptr) continue;
    throw Error(
        "parameter '{}' of {} is also {}, of which a rank holds only a shard. Register the Sharded "
        "module and not the block inside, and keep a tied weight out of sharded blocks.",
        named.name(), model_.name, guard->name);
  }
}

// The rank's devices, followed by any others that this model is on. Ranks can compare the order.
std::vector<c10::Device> Replica::devices_in_use() const {
  std::vector<c10::Device> devices = group_.devices();
  for (const auto& tensors : {model_.parameters, model_.buffers()}) {
    for (const NamedTensor& named : tensors) {
      const at::Tensor& tensor = named.tensor;
      if (tensor.is_cpu() || std::ranges::count(devices, tensor.device()) > 0) continue;
      if (tensor.device().type() != group_.device().type()) {
        throw Error(
            "'{}' of {} is on {}, but this rank runs on {}. Place it by ctx.device(), or change "
            "--device.",
            named.name(), model_.name, tensor.device().str(), group_.device().str());
      }
      devices.push_back(tensor.device());
    }
  }
  return devices;
}

void Replica::require_same_model_as_main(bool with_buffers) const {
  const std::vector<c10::Device> devices = devices_in_use();
  std::vector<std::string> facts{
      fmt::format("find_unused = {}, buffers = {}, bucket_bytes = {} and check_drift = {}",
                  options_.find_unused, options_.buffers == Buffers::kRank0 ? "kRank0" : "kLocal",
                  options_.bucket_bytes, options_.check_drift),
      fmt::format("split = {} and exchange_bfloat16 = {}",
                  options_.split == Split::kNone ? "kNone" : "kState", options_.exchange_bfloat16),
      fmt::format("non_finite = {}, static_graph = {} and gather_16_bit = {}",
                  kNonFiniteNames.at(static_cast<std::size_t>(options_.non_finite)),
                  options_.static_graph, options_.gather_16_bit)};
  for (const auto& named : model_.parameters) {
    facts.push_back(fact_about("parameter", named, registry_.layout_of(named.tensor), devices));
  }
  for (const auto& named : with_buffers ? model_.buffers() : std::vector<NamedTensor>()) {
    facts.push_back(fact_about("buffer", named, {}, devices));
  }
  require_same_as_main(group_, facts, model_.name,
                       "Build, place, freeze and replicate it alike on every rank; look for sizes "
                       "that come from the rank or from its own data, and for fixed devices.");
}

std::vector<bool> Replica::trainable_now() const {
  std::vector<bool> trainable;
  trainable.reserve(parameters_.size());
  for (const auto& parameter : parameters_) trainable.push_back(parameter.tensor().requires_grad());
  return trainable;
}

bool Replica::has_local_gradients() const {
  return std::ranges::any_of(parameters_, &Parameter::has_local_gradient);
}

bool Replica::needs_handshake() const {
  const std::vector<bool> trainable = trainable_now();
  if (std::ranges::count(trainable, true) == 0) return false;
  return !has_buckets_ || trainable != trainable_ ||
         (options_.buffers == Buffers::kRank0 && buffer_sync_.has_resized());
}

void Replica::inspect() {
  bool was_cleared = false;
  for (Parameter& parameter : parameters_) {
    parameter.follow_tensor();
    registry_.unreduced.require_no_plain_gradient(parameter.tensor());
    was_cleared = parameter.drop_local_gradient_if_cleared() || was_cleared;
  }
  if (!was_cleared) return;
  registry_.unreduced.check_unchanged();  // A step may have come before that zero_grad().
  if (!has_local_gradients()) accumulated = {};
}

void Replica::describe(ReplicaState& state) const {
  state.accumulated = accumulated;
  state.has_resized_buffers = options_.buffers == Buffers::kRank0 && buffer_sync_.has_resized();
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    const Parameter& parameter = parameters_[index];
    ParameterState& described = state.parameters[index];
    described.is_trainable = parameter.tensor().requires_grad();
    described.is_fsdp = parameter.is_fsdp();
    described.is_sparse = parameter.has_sparse_gradient();
    described.has_local_gradient = parameter.has_local_gradient();
    if (described.is_trainable != trainable_[index]) state.trainable_set_has_changed = true;
  }
}

// The buckets must be the same in every run of the job, at whichever step the run starts. With
// find_unused the graph may change from step to step, so we use the parameters' order, reversed.
void Replica::prepare_reducer(const at::Tensor& loss, bool trainable_set_has_changed,
                              BucketQueue& queue, CrossReplicaReducer& across_replicas) {
  if (trainable_set_has_changed) require_same_model_as_main(/*with_buffers=*/false);
  if (std::exchange(has_buckets_, true) && !trainable_set_has_changed) return;
  reducer_.reset();
  trainable_ = trainable_now();
  GradientOrder predicted = options_.find_unused ? GradientOrder() : predict_gradient_order(loss);
  std::vector<std::int64_t> places;
  std::vector<std::size_t> order;
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    const Parameter& parameter = parameters_[index];
    places.push_back(predicted[id_of(parameter.tensor())]);
    if (trainable_[index]) registry_.mark_as_trained(parameter.tensor());
    if (trainable_[index] && !parameter.has_sparse_gradient() && !parameter.is_fsdp()) {
      order.push_back(index);
    }
  }
  all_reduce(group_, places, Op::kMax, "the layout of a replica's buckets");
  if (order.empty()) return;
  std::ranges::reverse(order);
  std::ranges::stable_sort(order, {}, [&](std::size_t index) { return places[index]; });

  Tensors dense;
  dense.reserve(order.size());
  for (const std::size_t index : order) dense.push_back(parameters_[index].tensor());
  reducer_ =
      std::make_unique<Reducer>(std::move(dense), options_, registry_, queue, across_replicas);
}

void Replica::drop_abandoned_module() {
  if (has_seen_a_step && model_.owner.use_count() == 1) model_.owner.reset();
}

bool Replica::is_in_use() const {
  std::unordered_set<TensorId> reduced;
  for (const at::Tensor& tensor : reducer_ ? reducer_->parameters() : Tensors()) {
    reduced.insert(id_of(tensor));
  }
  const bool holds_module = static_cast<bool>(model_.is_module_held_elsewhere);
  if (parameters_.empty() || (holds_module && model_.is_module_held_elsewhere())) return true;
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    const NamedTensor& named = model_.parameters[index];
    // The reducer holds both the tensor and its accumulator.
    const std::size_t in_reducer = reduced.count(id_of(named.tensor));
    const std::size_t in_model = 1 + (holds_module ? named.names.size() : 0);
    if (parameters_[index].is_held_elsewhere(in_model + in_reducer, in_reducer)) return true;
  }
  return false;
}

void Replica::release() {
  reducer_.reset();
  parameters_.clear();
  model_ = {};
  registry_.buffers.erase(this);
}

}  // namespace ddplaunch
