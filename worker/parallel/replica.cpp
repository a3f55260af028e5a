#include "worker/parallel/replica.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "worker/comm/claim.h"
#include "worker/comm/collectives.h"
#include "worker/graph/graph.h"
#include "worker/parallel/sparse_gradient.h"
#include "worker/parallel/unreduced.h"

namespace ddplaunch {
namespace {

// With find_unused or shards, a field for each parameter follows these.
enum BallotField : std::uint8_t { kWantsReduction, kWeight, kTrainableChanged, kFirstUsedFlag };

// A call costs shared memory next to nothing, so it takes gradients while they are in the cache.
constexpr std::size_t kCacheSizedBytes = std::size_t{1} << 20U;

// The layout matters, as buckets hold each gradient in its parameter's memory order.
std::string fact_about(const char* kind, const NamedTensor& named,
                       const std::vector<c10::Device>& devices) {
  const at::Tensor& tensor = named.tensor;
  const Division* shard = shard_division_of(tensor);
  std::string fact = fmt::format("{} '{}' ({} {}", kind, named.name, toString(tensor.scalar_type()),
                                 shard != nullptr ? shard->shape : tensor.sizes().vec());
  if (shard != nullptr) fact += ", sharded";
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

bool goes_in_a_bucket(const Parameter& parameter) {
  return !parameter.has_sparse_gradient() && !parameter.is_shard();
}

double ratio(std::int64_t part, std::int64_t whole) {
  return whole == 0 ? 0 : static_cast<double>(part) / static_cast<double>(whole);
}

}  // namespace

Replica::Replica(Model model, const ReplicaOptions& options, Group& group, BucketQueue& queue)
    : model_(std::move(model)),
      options_(options),
      group_(group),
      queue_(queue),
      votes_on_use_(options.find_unused) {
  require_no_tie_to_a_block();
  const auto move_to = std::exchange(model_.move_to, {});
  if (options_.move) move_to(group_.device());
  require_same_model_as_main();
  if (const auto devices = devices_in_use(); devices != group.devices()) {
    claim_devices(group, devices);
  }

  std::vector<at::Tensor> weights;
  parameters_.reserve(model_.parameters.size());
  for (const NamedTensor& named : model_.parameters) {
    if (parameters_.emplace_back(named, model_.name, group, options.split).is_shard()) {
      votes_on_use_ = true;
    } else {
      weights.push_back(named.tensor);
    }
  }
  broadcast_from_main(group_, weights);
  buffer_sync_.run(group_, model_.buffers());
  trainable_ = trainable_now();
}

void Replica::require_no_tie_to_a_block() const {
  for (const NamedTensor& named : model_.parameters) {
    const Mark* mark = mark_of(named.tensor);
    if (mark == nullptr) continue;
    throw Error(
        "parameter '{}' of {} is also {}, of which a rank holds only a piece. Register the Sharded "
        "module and not the block inside, and keep a tied weight out of sharded blocks.",
        named.name, model_.name, mark->name);
  }
}

// The rank's devices, and then any more that this model is on, in an order that ranks can compare.
std::vector<c10::Device> Replica::devices_in_use() const {
  std::vector<c10::Device> devices = group_.devices();
  for (const auto& tensors : {model_.parameters, model_.buffers()}) {
    for (const auto& [name, tensor, sparse_gradient] : tensors) {
      if (tensor.is_cpu() || std::ranges::count(devices, tensor.device()) > 0) continue;
      if (tensor.device().type() != group_.device().type()) {
        throw Error(
            "'{}' of {} is on {}, but this rank runs on {}. Place it by ctx.device(), or change "
            "--device.",
            name, model_.name, tensor.device().str(), group_.device().str());
      }
      devices.push_back(tensor.device());
    }
  }
  return devices;
}

void Replica::require_same_model_as_main() const {
  const std::vector<c10::Device> devices = devices_in_use();
  std::vector<std::string> facts{
      fmt::format("find_unused = {}, buffers = {}, bucket_bytes = {} and check_drift = {}",
                  options_.find_unused, options_.buffers == Buffers::kRank0 ? "kRank0" : "kLocal",
                  options_.bucket_bytes, options_.check_drift),
      fmt::format("split = {} and exchange_bfloat16 = {}",
                  options_.split == Split::kNone ? "kNone" : "kState", options_.exchange_bfloat16)};
  for (const auto& named : model_.parameters) {
    facts.push_back(fact_about("parameter", named, devices));
  }
  for (const auto& named : model_.buffers()) facts.push_back(fact_about("buffer", named, devices));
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

// The order must be the same in every run of the job, whichever step that starts at. With
// find_unused the graph may change, so the parameters' own order, last first, has to do.
void Replica::build_reducer(const at::Tensor& loss) {
  reducer_.reset();
  has_laid_out_ = true;
  trainable_ = trainable_now();
  Arrivals arrivals = options_.find_unused ? Arrivals() : foresee_arrivals(loss);
  std::vector<std::int64_t> places;
  std::vector<std::size_t> order;
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    places.push_back(arrivals[parameters_[index].tensor().unsafeGetTensorImpl()]);
    if (trainable_[index] && goes_in_a_bucket(parameters_[index])) order.push_back(index);
  }
  all_reduce(group_, places, Op::kMax, "the layout of a replica's buckets");
  std::ranges::reverse(order);
  std::ranges::stable_sort(order, {}, [&](std::size_t index) { return places[index]; });
  std::vector<at::Tensor> dense;
  dense.reserve(order.size());
  for (const std::size_t index : order) dense.push_back(parameters_[index].tensor());
  if (dense.empty()) return;
  const bool in_shared_memory =
      group_.shared_memory() != nullptr && std::ranges::all_of(dense, &at::Tensor::is_cpu);
  ReplicaOptions options = options_;
  if (in_shared_memory) options.bucket_bytes = std::min(options.bucket_bytes, kCacheSizedBytes);
  reducer_ = options.split == Split::kState || in_shared_memory
                 ? make_direct_reducer(dense, options, group_, queue_)
                 : make_bucket_reducer(std::move(dense), options, group_, queue_);
}

std::vector<NamedTensor> Replica::local_buffers() const {
  return options_.buffers == Buffers::kLocal ? model_.buffers() : std::vector<NamedTensor>();
}

bool Replica::holds_shares() const {
  return window_.unit_weight > 0 && std::ranges::any_of(parameters_, &Parameter::holds_share);
}

void Replica::inspect() {
  auto& unreduced = UnreducedGradients::instance();
  bool cleared = false;
  for (Parameter& parameter : parameters_) {
    parameter.follow();
    unreduced.require_no_plain_gradient(parameter.tensor());
    cleared = parameter.drop_share_if_cleared() || cleared;
  }
  if (!cleared) return;
  unreduced.require_unchanged();  // A step may have come before that zero_grad().
  if (!holds_shares()) window_ = {};
}

double Replica::begin_accumulation(const Reach& reach, std::int64_t weight,
                                   std::int64_t call_weight) {
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    if (reach[index]) parameters_[index].begin_share();
  }
  // The total is not known yet. Dividing by the first weight keeps half precision in range.
  if (window_.unit_weight == 0) window_.unit_weight = call_weight;
  window_.weight += weight;
  return ratio(call_weight, window_.unit_weight);
}

void Replica::end_accumulation(const Reach& reach) {
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    if (reach[index]) parameters_[index].end_share();
  }
}

std::size_t Replica::ballot_size() const {
  return kFirstUsedFlag + (votes_on_use_ ? parameters_.size() : 0);
}

void Replica::fill_ballot(std::span<std::int64_t> ballot, const Reach& reach, std::int64_t weight,
                          bool wants_reduction) const {
  ballot[kWantsReduction] = wants_reduction ? 1 : 0;
  ballot[kWeight] = weight + window_.weight;
  ballot[kTrainableChanged] = trainable_now() != trainable_ ? 1 : 0;
  if (!votes_on_use_) return;
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    const bool used = (weight > 0 && reach[index]) || parameters_[index].holds_share();
    ballot[kFirstUsedFlag + index] = used ? 1 : 0;
  }
}

bool Replica::is_elected(std::span<const std::int64_t> tally) { return tally[kWantsReduction] > 0; }

void Replica::reach_shards_alike(std::span<const std::int64_t> tally, Reach& reach) const {
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    if (parameters_[index].is_shard()) reach[index] = tally[kFirstUsedFlag + index] > 0;
  }
}

void Replica::expect_deliveries(const Reach& reach, double scale, Turns& turns) const {
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    if (!reach[index] || !parameters_[index].is_shard()) continue;
    turns.deliveries[parameters_[index].tensor().unsafeGetTensorImpl()] = {
        .scale = scale, .in_bfloat16 = options_.exchange_bfloat16};
  }
}

void Replica::require_all_used(const Reach& reach) const {
  std::vector<const Parameter*> unused;
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    const Parameter& parameter = parameters_[index];
    if (trainable_[index] && !reach[index] && !parameter.holds_share()) {
      unused.push_back(&parameter);
    }
  }
  if (unused.empty()) return;
  throw Error(
      "the loss does not depend on {}{}. If that is meant, replicate with {{.find_unused = true}}, "
      "or freeze what is unused with requires_grad_(false).",
      unused[0]->full_name(),
      unused.size() > 1 ? fmt::format(", nor on {} more", unused.size() - 1) : "");
}

double Replica::begin_reduction(std::span<const std::int64_t> tally, const Reach& reach,
                                const at::Tensor& loss, std::int64_t weight,
                                std::int64_t call_weight) {
  if (tally[kTrainableChanged] > 0) require_same_model_as_main();
  if (tally[kTrainableChanged] > 0 || !has_laid_out_) build_reducer(loss);
  if (!options_.find_unused && weight > 0) require_all_used(reach);

  const double share_scale = ratio(std::exchange(window_, {}).unit_weight, tally[kWeight]);
  for (Parameter& parameter : parameters_) {
    if (parameter.tensor().requires_grad()) {
      parameter.prepare_term(share_scale, group_.rank() == 0);
    } else if (parameter.holds_share()) {
      throw Error(
          "{} was frozen between a backward with .sync = false and its reduction. Freeze it after "
          "the step.",
          parameter.full_name());
    }
  }
  if (reducer_) reducer_->arm();
  return ratio(call_weight, tally[kWeight]);
}

std::vector<at::Tensor> Replica::unreached_by(const Reach& reach) const {
  std::vector<at::Tensor> unreached;
  for (std::size_t index = parameters_.size(); index-- > 0;) {
    if (trainable_[index] && !reach[index] && goes_in_a_bucket(parameters_[index])) {
      unreached.push_back(parameters_[index].tensor());
    }
  }
  return unreached;
}

void Replica::end_reduction(std::span<const std::int64_t> tally) {
  if (reducer_) reducer_->finish();
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    if (!trainable_[index]) continue;
    Parameter& parameter = parameters_[index];
    if (parameter.has_sparse_gradient()) reduce_sparse_gradient(group_, parameter.tensor());
    parameter.complete_term();
    // As in one process: what nobody used has no gradient, so momentum and decay pass it by.
    if (options_.find_unused && tally[kFirstUsedFlag + index] == 0 &&
        !parameter.had_reduced_gradient()) {
      parameter.tensor().mutable_grad().reset();
    }
  }
  if (options_.buffers == Buffers::kRank0) buffer_sync_.run(group_, model_.buffers());
}

void Replica::sit_out() {
  if (!holds_shares()) window_ = {};
}

void Replica::expect_gradients(std::optional<double> scale) {
  for (Parameter& parameter : parameters_) parameter.expect_gradients(scale);
}

}  // namespace ddplaunch
