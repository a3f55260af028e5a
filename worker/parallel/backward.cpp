#include <ATen/autocast_mode.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "common/random.h"
#include "worker/autograd/gradient_hooks.h"
#include "worker/autograd/graph.h"
#include "worker/capture/recording.h"
#include "worker/device/graph.h"
#include "worker/parallel/clip.h"
#include "worker/parallel/corrections.h"
#include "worker/parallel/data_parallel.h"

namespace ddplaunch {
namespace {

at::Tensor zeros_for(at::IntArrayRef shape, const at::TensorOptions& options) {
  return at::zeros({}, options).expand(shape);
}

// A tensor from which autograd can start at `node`.
at::Tensor root_at(CollectiveNode& node) {
  const auto& output = node.input_metadata(0);
  at::Tensor root =
      zeros_for(C10_AS_INTARRAYREF_SLOW(output.shape_as_dim_vector()), output.options())
          .variable_data();
  send_gradient_to(root, node.getptr(), 0);
  return root;
}

// A value beyond the range of half precision must become infinite, and must not throw.
at::Tensor filled_like(const at::Tensor& loss, double value) {
  if (loss.scalar_type() != at::kHalf) return at::full(loss.sizes(), value, loss.options());
  return at::full(loss.sizes(), value, loss.options().dtype(at::kFloat)).to(at::kHalf);
}

// A weight on the device counts as 1.
double checked_weight(const at::Tensor& loss, const detail::LossWeight& given) {
  if (!loss.defined() || loss.numel() != 1) {
    throw Error("ctx.backward's loss has {} values. Reduce it to one, with mean().", loss.numel());
  }
  const at::Tensor* tensor = given.tensor();
  if (tensor != nullptr && (!tensor->defined() || tensor->numel() != 1)) {
    throw Error("ctx.backward's weight has {} values. Add them up, with sum().", tensor->numel());
  }
  const double weight = tensor != nullptr && tensor->is_cpu() ? tensor->item<double>() : +given;
  if (weight != 0 && (std::isnan(weight) || weight < kMinWeight || weight > kMaxWeight)) {
    throw Error(
        "ctx.backward's weight is {}, but it counts samples. Give 0, or a number from {} to {:g}.",
        weight, kMinWeight, kMaxWeight);
  }
  return weight;
}

void require_none_missing(const Replica& replica, const ReplicaPlan& plan, const Graph& graph) {
  const auto first = std::ranges::find_if(plan.parameters, &ParameterPlan::is_missing);
  if (first == plan.parameters.end()) return;
  const auto more = std::ranges::count_if(plan.parameters, &ParameterPlan::is_missing) - 1;
  throw Error(
      "the loss does not depend on {}{}. If that is meant, replicate with {{.find_unused = true}}, "
      "or freeze what is unused with requires_grad_(false).{}",
      replica.parameters().begin()[first - plan.parameters.begin()].full_name(),
      more > 0 ? fmt::format(", nor on {} more", more) : "",
      graph.has_custom_functions
          ? " If a custom function runs it again in backward, use ddplaunch::recompute instead."
          : "");
}

void require_capturable(const Replica& replica, Recording& recording) {
  if (!recording.replicas.insert(&replica).second) return;
  if (replica.options().non_finite == NonFinite::kSkip) {
    throw cannot_capture("NonFinite::kSkip waits for the device",
                         "Use a loss scaler's clip_and_step, which skips such steps too.");
  }
  for (const Parameter& parameter : replica.parameters()) {
    if (!parameter.tensor().requires_grad()) continue;
    if (parameter.has_sparse_gradient()) {
      throw cannot_capture(fmt::format("{} has a sparse gradient", parameter.full_name()),
                           "Turn the embedding's sparse option off.");
    }
    if (!parameter.tensor().grad().defined()) continue;
    throw cannot_capture(
        fmt::format("{} has a gradient from before the call", parameter.full_name()),
        "Start it with zero_grad(), and leave set_to_none on.");
  }
}

void begin_reduction(Replica& replica, const ReplicaPlan& plan) {
  Tensors trainable;
  for (Parameter& parameter : replica.parameters()) {
    if (parameter.tensor().requires_grad()) {
      parameter.begin_reduction();
      trainable.push_back(parameter.tensor());
    } else if (parameter.has_local_gradient()) {
      throw Error(
          "{} was frozen between a backward with .sync = false and its reduction. Freeze it after "
          "the step.",
          parameter.full_name());
    }
  }
  scale_gradients(trainable, plan.local_gradient_scale);
}

}  // namespace

// One call of ctx.backward on this rank: it makes the plan, and carries it out.
class DataParallel::Backward {
 public:
  Backward(DataParallel& parallel, const at::Tensor& loss, const BackwardOptions& options,
           double weight, const detail::LossScale* loss_scale);
  void run();

 private:
  std::vector<Replica*> allowed_replicas() const;
  void describe_replicas();
  void require_no_gradient_in_terms() const;
  std::vector<std::int64_t> shake_hands();
  std::int64_t digest_of_places() const;
  Handshake::Facts own_facts() const;
  void act_on(const Handshake::Result& result, bool has_samples);
  void begin_replicas();
  void note_what_is_on_the_device(Replica& replica, const ReplicaState& state) const;
  void begin_parameters(Replica& replica, const ReplicaState& state, const ReplicaPlan& plan);
  void hook_other_leaves(TemporaryHooks& hooks, Corrections& corrections) const;
  at::Tensor gradient_of_loss() const;
  void run_autograd(Corrections& corrections);
  void end_replicas(Corrections& corrections);
  void end_reduction(std::size_t number, const at::Tensor& correction) const;

  DataParallel& parallel_;
  const ProcessGroup& group_ = parallel_.group();
  const std::vector<Replica*>& replicas_ = parallel_.replicas_;
  const at::Tensor& loss_;
  const BackwardOptions& options_;
  const detail::LossScale* loss_scale_;
  at::Tensor weight_on_device_;
  at::Tensor scale_on_device_;
  std::vector<Replica*> allowed_ = allowed_replicas();
  bool is_static_ = Recording::current() == nullptr && StaticGraph::applies_to(allowed_);
  Graph graph_;
  CollectiveSchedule schedule_{graph_.collective_nodes};
  // How many collective nodes have run when a parameter's gradient is ready, if all ranks agree.
  std::optional<GradientOrder> places_;
  BackwardState state_;
  BackwardPlan plan_;
  std::vector<double> late_signals_;  // Of a handshake that does not block.
  Tensors replicated_leaves_;
  Tensors other_leaves_;
  Tensors need_zeros_;
};

void DataParallel::backward(const at::Tensor& loss, const BackwardOptions& options,
                            const detail::LossScale* loss_scale) {
  RECORD_USER_SCOPE("ctx.backward");
  const Recording::Untraced our_own_work;
  const double weight = checked_weight(loss, options.weight);
  if (Recording* recording = Recording::current()) {
    recording->trace().add(options.weight.tensor() != nullptr
                               ? "ctx.backward"
                               : fmt::format("ctx.backward with the weight {}", weight));
  }
  Recording::after_each_step([this, value = loss.detach(), weight, is_reused = is_capturing()] {
    on_backward_(value, weight);
    if (weight > 0) finite_check_.on_loss(is_reused ? value.clone() : value);
  });
  if (std::exchange(was_interrupted_, true)) {
    throw Error(
        "an earlier ctx.backward threw, which left the ranks out of step. Let that exception end "
        "the trainer.");
  }
  if (const ProcessGroup* tensor_group = world_.mesh().tensor()) {
    loss_check_.run(*tensor_group, loss, "the loss");
  }
  at::autocast::clear_cache();  // The weights are about to change.
  Backward(*this, loss, options, weight, loss_scale).run();
  was_interrupted_ = false;
  world_.heartbeat();
}

DataParallel::Backward::Backward(DataParallel& parallel, const at::Tensor& loss,
                                 const BackwardOptions& options, double weight,
                                 const detail::LossScale* loss_scale)
    : parallel_(parallel),
      loss_(loss),
      options_(options),
      loss_scale_(loss_scale),
      scale_on_device_(loss_scale != nullptr ? loss_scale->on_device() : at::Tensor()),
      graph_(is_static_
                 ? parallel.static_graph_.graph_of(loss, allowed_, weight > 0 && options.sync)
                 : graph_of(loss)),
      state_{.weight = weight,
             .is_extra_term = options.extra_term,
             .sync = options.sync,
             .loss_has_graph = loss.requires_grad(),
             .has_collective_nodes = !graph_.collective_nodes.empty(),
             .others_need_gradients =
                 std::ranges::any_of(graph_.collective_nodes, &CollectiveNode::couples_empty_ranks),
             .has_hooks = !graph_.nodes_with_hooks.empty() || graph_.has_custom_functions} {
  if (loss_scale != nullptr && !scale_on_device_.defined()) {
    state_.loss_scale = loss_scale->read().scale;
  }
  const at::Tensor* given = options.weight.tensor();
  if (given == nullptr || given->is_cpu()) return;
  if (state_.has_hooks || !loss.requires_grad()) {
    refuse_in_captured_step("a weight on the device meets a hook or a custom function",
                            "Give ctx.backward a number as the weight.");
    state_.weight = checked_weight(loss, read_number(*given));
  } else {
    weight_on_device_ = given->detach().reshape({}).to(group_.device(), at::kDouble);
    state_.is_weight_nominal = true;
  }
}

void DataParallel::Backward::run() {
  if (!state_.needs_handshake() && state_.weight == 0) return;
  describe_replicas();
  if (parallel_.world_.mesh().tensor() != nullptr) require_no_gradient_in_terms();
  plan_ = plan_backward(state_, shake_hands());
  schedule_.deferred_scale = plan_.deferred_scale;
  begin_replicas();
  Corrections corrections(group_, replicas_, state_, plan_, scale_on_device_, late_signals_);
  run_autograd(corrections);
  end_replicas(corrections);
  if (late_signals_.empty()) return;
  if (const auto earlier = parallel_.handshake_.end(corrections.sums_of_signals())) {
    act_on(*earlier, /*has_samples=*/true);
  }
}

std::vector<Replica*> DataParallel::Backward::allowed_replicas() const {
  std::vector<Replica*> allowed = replicas_;
  std::erase_if(allowed, [&](const Replica* replica) {
    const auto is_this = [&](const Replica& listed) { return &listed == replica; };
    return !options_.only.empty() && std::ranges::none_of(options_.only, is_this);
  });
  return allowed;
}

void DataParallel::Backward::describe_replicas() {
  std::vector<ReplicaState>& states = state_.replicas;
  for (const Replica* replica : replicas_) {
    states.push_back({.parameters = std::vector<ParameterState>(replica->parameters().size()),
                      .is_allowed = std::ranges::count(allowed_, replica) > 0,
                      .find_unused = replica->options().find_unused});
  }
  for (at::Tensor& leaf : graph_.leaves) {
    if (const auto place = parallel_.registry_.place_of(leaf)) {
      if (!states[place->replica].is_allowed) continue;
      states[place->replica].parameters[place->parameter].is_reached = true;
      replicated_leaves_.push_back(std::move(leaf));
    } else if (options_.only.empty()) {
      if (const ShardSpec* sharding = parallel_.registry_.layout_of(leaf).sharding) {
        throw Error("{} is in no replica. Pass the model that holds its block to ctx.replicate.",
                    sharding->name());
      }
      other_leaves_.push_back(std::move(leaf));
    }
  }
  // A replica that this call does not concern may hold any gradient, such as a saliency map.
  for (std::size_t index = 0; index < replicas_.size(); ++index) {
    Replica& replica = *replicas_[index];
    const bool may_be_reduced =
        state_.needs_handshake() && states[index].is_allowed && replica.has_local_gradients();
    if (states[index].counts_samples() || may_be_reduced) replica.inspect();
    replica.describe(states[index]);
  }
}

// The ranks of a tensor group each compute one term of a gradient. Only a replica sums the terms.
void DataParallel::Backward::require_no_gradient_in_terms() const {
  if (!other_leaves_.empty()) {
    throw Error(
        "the loss gives a gradient to a tensor of shape {} that is in no replica. With a tensor "
        "axis in the mesh, this rank would get only a part of it. Register the tensor in a "
        "replicated module, or detach it.",
        other_leaves_[0].sizes().vec());
  }
  if (std::ranges::any_of(schedule_.nodes(), &CollectiveNode::is_tensor_parallel) &&
      !std::ranges::all_of(graph_.nodes_with_hooks, leaf_at)) {
    throw Error(
        "an activation has a hook or retain_grad(), but with tensor-parallel layers a rank sees "
        "only a part of its gradient. Remove the hook. To scale a gradient, use a custom "
        "function.");
  }
}

std::int64_t DataParallel::Backward::digest_of_places() const {
  if (!places_) return 0;
  std::uint64_t digest = 0;
  for (const Replica* replica : allowed_) {
    for (const Parameter& parameter : replica->parameters()) {
      const auto found = places_->find(id_of(parameter.tensor()));
      const bool has_place = found != places_->end() && !parameter.is_fsdp();
      digest = digest * 1'000'003 + static_cast<std::uint64_t>(has_place ? found->second : 0) + 1;
    }
  }
  // Unless it is mixed, one rank's digest could be the mean of the others'.
  return static_cast<std::int64_t>(derive_seed(digest, 0) >> 24U);
}

Handshake::Facts DataParallel::Backward::own_facts() const {
  return {.collective_nodes = schedule_.digest(),
          .places_of_gradients = digest_of_places(),
          .has_scale_on_device = scale_on_device_.defined(),
          .weight = state_.weight};
}

std::vector<std::int64_t> DataParallel::Backward::shake_hands() {
  if (!state_.needs_handshake()) return {};
  parallel_.registry_.unreduced.check_unchanged();
  if (state_.sync && state_.has_collective_nodes) {
    places_ = count_nodes_before_gradients(loss_, schedule_, group_.device());
  }
  const Handshake::Facts facts = own_facts();
  std::vector<std::int64_t> totals = handshake_counts(state_);
  StaticGraph& known = parallel_.static_graph_;
  // On CPUs the host has no queue to run ahead of, so a handshake that blocks costs nothing more.
  const bool is_nominal = is_static_ && !group_.device().is_cpu();
  bool have_same_places = known.have_same_places;
  if (!is_nominal || StaticGraph::need_handshake(allowed_)) {
    Handshake::Result result = parallel_.handshake_.run(std::move(totals), facts, "ctx.backward");
    act_on(result, any_rank_has_weight(result.totals));
    totals = std::move(result.totals);
    have_same_places = result.have_same_places;
    if (is_nominal) known.nominal_weight = nominal_weight_for(totals);
    if (is_nominal) known.have_same_places = have_same_places;
  } else if (state_.sync) {
    late_signals_ = parallel_.handshake_.begin(facts);
  }
  if (!have_same_places) places_.reset();
  return is_nominal ? with_nominal_weights(state_, std::move(totals), known.nominal_weight)
                    : totals;
}

void DataParallel::Backward::act_on(const Handshake::Result& result, bool has_samples) {
  if (has_samples && !result.have_same_nodes) {
    throw Error(
        "the ranks' losses come through different calls of Sharded or SyncBatchNorm modules, of "
        "parallel layers or of collectives with gradients, whose backward needs every rank. "
        "Compute the loss through the same ones on all ranks, also where the weight is 0.");
  }
  if (!result.has_found_non_finite) return;
  parallel_.was_interrupted_ = false;  // All ranks throw together, and no collective is running.
  parallel_.finite_check_.require_finite();
  parallel_.was_interrupted_ = true;
}

void DataParallel::Backward::begin_replicas() {
  BucketQueue& queue = parallel_.queue_;
  FiniteCheck& finite_check = parallel_.finite_check_;
  const std::size_t nodes = plan_.call_weight > 0 ? schedule_.nodes().size() : 0;
  const auto place_of = [&](const at::Tensor& parameter) {
    return places_ ? std::min(nodes, static_cast<std::size_t>((*places_)[id_of(parameter)]))
                   : nodes;
  };
  queue.clear();
  parallel_.across_replicas_.begin();
  schedule_.before_node = [&queue] { queue.require_none_is_late(); };
  schedule_.after_node = [&queue] { queue.count_node(); };
  // A module that was replicated later is usually nearer the loss, so its buckets fill first.
  for (std::size_t number = replicas_.size(); number-- > 0;) {
    Replica& replica = *replicas_[number];
    const ReplicaPlan& plan = plan_.replicas[number];
    if (plan.takes_part && !state_.replicas[number].counts_samples()) replica.inspect();
    replica.accumulated = plan.accumulated;
    if (!plan.takes_part) continue;
    if (Recording* recording = Recording::current()) require_capturable(replica, *recording);
    note_what_is_on_the_device(replica, state_.replicas[number]);
    if (state_.sync) {
      if (!replica.has_buckets() || plan.trainable_set_has_changed) {
        finite_check.exempt_infinite_parameters(replica);
      }
      Recording::after_each_step([&finite_check, &replica] { finite_check.on_reduction(replica); });
      replica.prepare_reducer(loss_, plan.trainable_set_has_changed, queue,
                              parallel_.across_replicas_);
    }
    require_none_missing(replica, plan, graph_);
    begin_parameters(replica, state_.replicas[number], plan);
    if (state_.sync && replica.reducer() != nullptr) replica.reducer()->begin(place_of);
  }
}

void DataParallel::Backward::note_what_is_on_the_device(Replica& replica,
                                                        const ReplicaState& state) const {
  const std::int64_t revision = scale_on_device_.defined() ? loss_scale_->revision() : 0;
  if (std::exchange(replica.revision_of_loss_scale, revision) != revision &&
      state.has_local_gradients()) {
    throw Error(
        "a gradient is being accumulated with two loss scales. After clip_and_step, make all calls "
        "of one accumulation through that scaler, and take its steps only between accumulations.");
  }
  at::Tensor& beyond = replica.weight_beyond_nominal;
  if (!state.accumulated.is_nominal) beyond.reset();
  if (!weight_on_device_.defined()) return;
  const std::int64_t place = state_.is_extra_term ? 1 : 0;
  const at::Tensor more = at::constant_pad_nd((weight_on_device_ - 1).view(1), {place, 1 - place});
  beyond = beyond.defined() ? beyond + more : more;
}

void DataParallel::Backward::begin_parameters(Replica& replica, const ReplicaState& state,
                                              const ReplicaPlan& plan) {
  const bool is_coupled = std::ranges::any_of(schedule_.nodes(), &CollectiveNode::couples_ranks);
  const bool is_corrected = plan.has_nominal_weight || scale_on_device_.defined();
  if (state_.sync) begin_reduction(replica, plan);
  for (std::size_t index = plan.parameters.size(); index-- > 0;) {
    Parameter& parameter = replica.parameters()[index];
    const bool gets_gradient = plan.parameters[index].gets_gradient;
    const bool needs_zeros = plan.parameters[index].needs_zeros;
    parameter.expect({{.scale = plan.new_gradient_scale * plan_.deferred_scale,
                       .has_gradient = needs_zeros || state.parameters[index].is_reached,
                       .is_zeros = needs_zeros && !is_coupled}});
    if (!state_.sync && gets_gradient) parameter.begin_accumulation();
    if (state_.sync && state.parameters[index].is_trainable && !is_corrected) {
      parameter.reduce_earlier_gradient_too(group_.rank() == 0);
    }
    if (needs_zeros) need_zeros_.push_back(parameter.tensor());
    if (!gets_gradient || !parameter.is_fsdp()) continue;
    if (has_gradient_hooks(parameter.tensor())) warn_of_hook(group_, parameter.full_name());
    schedule_.shard_reductions[id_of(parameter.tensor())] = {
        .scale = plan.new_gradient_scale,
        .in_bfloat16 = replica.options().exchange_bfloat16,
        .ends_accumulation = state_.sync};
  }
}

// The gradients of leaves in no replica stay on this rank, and get the same scale with hooks or
// not.
void DataParallel::Backward::hook_other_leaves(TemporaryHooks& hooks,
                                               Corrections& corrections) const {
  if (other_leaves_.empty()) return;
  refuse_in_captured_step("its loss gives a gradient to a tensor that is in no replica",
                          "Register that tensor in a replicated module, or detach it.");
  const double divisor = state_.loss_scale / plan_.deferred_scale;
  const auto first = std::ranges::find_if(plan_.replicas, &ReplicaPlan::takes_part);
  const at::Tensor factor =
      corrections.factor_for(static_cast<std::size_t>(first - plan_.replicas.begin()));
  for (const at::Tensor& leaf : other_leaves_) {
    parallel_.registry_.unreduced.add(
        leaf, fmt::format("a tensor of shape {} that is in no replica", leaf.sizes().vec()),
        LocalBecause::kNotReplicated);
    if ((divisor == 1 && !factor.defined()) || loss_.is_leaf()) continue;
    hooks.change_gradients(*accumulator_of(leaf), [divisor, factor](const at::Tensor& gradient) {
      const at::Tensor divided = gradient / divisor;
      return factor.defined() ? divided.mul_(factor.to(gradient.device())) : divided;
    });
  }
}

at::Tensor DataParallel::Backward::gradient_of_loss() const {
  at::Tensor factor = weight_on_device_;
  if (scale_on_device_.defined()) {
    factor = factor.defined() ? factor * scale_on_device_ : scale_on_device_;
  }
  if (!factor.defined()) return filled_like(loss_, plan_.loss_gradient);
  return (factor * plan_.loss_gradient).to(loss_.options()).view(loss_.sizes());
}

void DataParallel::Backward::run_autograd(Corrections& corrections) {
  Tensors roots = need_zeros_;
  Tensors targets;  // An empty list means every leaf.
  if (!options_.only.empty()) {
    targets = roots;
    targets.insert(targets.end(), replicated_leaves_.begin(), replicated_leaves_.end());
  }
  const bool has_leaves = !replicated_leaves_.empty() || !other_leaves_.empty();
  const bool has_samples = plan_.call_weight > 0;
  // With weight 0 autograd does not start at the loss, since 0 times NaN is NaN. But this rank's
  // part of SyncBatchNorm's statistics still affects the other ranks' losses.
  if (state_.weight == 0 && has_samples && has_leaves) {
    for (CollectiveNode* node : schedule_.nodes()) {
      if (node->couples_ranks()) roots.push_back(root_at(*node));
    }
  }
  Tensors gradients;
  for (const at::Tensor& root : roots) gradients.push_back(zeros_for(root.sizes(), root.options()));
  if (state_.weight > 0 && has_leaves) {
    roots.push_back(loss_);
    gradients.push_back(gradient_of_loss());
  }

  TemporaryHooks hooks;
  for (auto* node : graph_.nodes_with_hooks) {
    if (scale_on_device_.defined()) hooks.hide_loss_scale(*node, scale_on_device_);
    if (state_.loss_scale != 1) hooks.hide_loss_scale(*node, at::scalar_tensor(state_.loss_scale));
  }
  if (has_samples) hook_other_leaves(hooks, corrections);

  // The trainer may still be in an autocast scope, but backward must follow forward's dtypes.
  const SkipDispatchKeys no_autocast(c10::autocast_dispatch_keyset);
  if (!roots.empty()) {
    torch::autograd::backward(roots, gradients, options_.retain_graph, /*create_graph=*/false,
                              targets);
  }
  const at::NoGradGuard no_grad;
  if (has_samples) schedule_.run_remaining_with_zeros();
}

void DataParallel::Backward::end_replicas(Corrections& corrections) {
  parallel_.fsdp_.finish_backward();
  if (!parallel_.queue_.all_have_started()) {
    if (is_static_) StaticGraph::require_all_reached(allowed_);
    TORCH_INTERNAL_ASSERT(false, "a backward ended with buckets that were never ready");
  }
  std::vector<Replica*> may_skip;
  for (std::size_t number = 0; number < replicas_.size(); ++number) {
    Replica& replica = *replicas_[number];
    const ReplicaPlan& plan = plan_.replicas[number];
    if (!plan.takes_part) continue;
    if (state_.sync) end_reduction(number, corrections.factor_for(number));
    for (std::size_t index = 0; index < plan.parameters.size(); ++index) {
      Parameter& parameter = replica.parameters()[index];
      parameter.expect(std::nullopt);
      if (!state_.sync && plan.parameters[index].gets_gradient) parameter.end_accumulation();
      if (Recording* recording = Recording::current()) {
        recording->trace().add_own(parameter.tensor().grad());
      }
    }
    if (replica.options().non_finite == NonFinite::kSkip) may_skip.push_back(&replica);
  }
  if (!state_.sync) parallel_.registry_.unreduced.take_samples();
  // A loss scaler must see the overflow, and skips the step itself.
  if (state_.sync && loss_scale_ == nullptr) parallel_.skipper_.after_reduction(may_skip);
}

void DataParallel::Backward::end_reduction(std::size_t number, const at::Tensor& correction) const {
  Replica& replica = *replicas_[number];
  const ReplicaPlan& plan = plan_.replicas[number];
  const std::vector<ParameterState>& states = state_.replicas[number].parameters;
  if (replica.reducer() != nullptr) replica.reducer()->finish();
  Tensors shards;  // Some may have a gradient only from the earlier calls of an accumulation.
  for (std::size_t index = 0; index < states.size(); ++index) {
    if (states[index].is_trainable && states[index].is_fsdp && plan.parameters[index].is_used) {
      shards.push_back(replica.parameters()[index].tensor());
    }
  }
  parallel_.across_replicas_.start(shards, replica.options().exchange_bfloat16);
  parallel_.across_replicas_.finish();
  Tensors corrected;
  for (std::size_t index = 0; index < states.size(); ++index) {
    if (!states[index].is_trainable) continue;
    const at::Tensor& parameter = replica.parameters()[index].tensor();
    if (states[index].is_sparse) reduce_sparse_gradient(group_, parameter);
    if (correction.defined()) corrected.push_back(parameter);
  }
  if (correction.defined()) scale_gradients(corrected, correction);
  for (std::size_t index = 0; index < states.size(); ++index) {
    if (!states[index].is_trainable) continue;
    replica.parameters()[index].end_reduction(plan.parameters[index].is_used ||
                                              !replica.options().find_unused);
  }
  if (replica.options().buffers == Buffers::kRank0) {
    replica.buffer_sync().broadcast(plan.has_resized_buffers);
  }
}

}  // namespace ddplaunch
