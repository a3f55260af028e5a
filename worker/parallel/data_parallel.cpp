#include "worker/parallel/data_parallel.h"

#include <ATen/autocast_mode.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "worker/autograd/graph.h"
#include "worker/comm/collectives.h"

namespace ddplaunch {

// One call of ctx.backward, on this rank.
struct DataParallel::Call {
  const at::Tensor& loss;
  const BackwardOptions& options;
  bool has_loss_scaler;
  Graph graph;
  CollectiveSchedule schedule{graph.collective_nodes};
  BackwardState state{};
  BackwardPlan plan{};
  Tensors replicated_leaves{};
  Tensors other_leaves{};
  Tensors need_zeros{};
};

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

void require_valid(const at::Tensor& loss, double weight) {
  if (weight != 0 && (std::isnan(weight) || weight < kMinWeight || weight > kMaxWeight)) {
    throw Error(
        "ctx.backward's weight is {}, but it counts samples. Give 0, or a number from {} to {:g}.",
        weight, kMinWeight, kMaxWeight);
  }
  if (!loss.defined() || loss.numel() != 1) {
    throw Error("ctx.backward's loss has {} values. Reduce it to one, with mean().", loss.numel());
  }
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

void begin_reduction(Parameter& parameter, const ReplicaPlan& plan, bool is_main) {
  if (parameter.tensor().requires_grad()) {
    parameter.begin_reduction(plan.local_gradient_scale, is_main);
  } else if (parameter.has_local_gradient()) {
    throw Error(
        "{} was frozen between a backward with .sync = false and its reduction. Freeze it after "
        "the step.",
        parameter.full_name());
  }
}

}  // namespace

void DataParallel::require_not_replicated(const Model& model) const {
  for (const NamedTensor& named : model.parameters) {
    const auto place = registry_.place_of(named.tensor);
    if (!place) continue;
    throw Error(
        "parameter '{}' of {} is replicated already, as {}. Replicate each module once, after "
        "sharding its blocks, and modules that share weights together, under one parent.",
        named.name(), model.name,
        replicas_[place->replica]->parameters()[place->parameter].full_name());
  }
}

Replica& DataParallel::replicate(Model model, const ReplicaOptions& options) {
  if (options.bucket_bytes == 0) throw Error("bucket_bytes is 0. Leave it out, for 25 MiB.");
  require_not_replicated(model);
  release_unused_replicas();  // First, so that the device does not hold both models.
  Replica& replica = all_replicas_.emplace_back(std::move(model), options, world_, registry_);
  at::autocast::clear_cache();  // It may hold casts of this rank's own first weights.
  replicas_.push_back(&replica);
  has_new_replica_ = true;
  register_replicas();
  if (options.non_finite == NonFinite::kSkip) skipper_.remember_buffers(replica);
  return replica;
}

void DataParallel::register_replicas() {
  for (std::size_t number = 0; number < replicas_.size(); ++number) {
    const Replica& replica = *replicas_[number];
    for (std::size_t index = 0; index < replica.parameters().size(); ++index) {
      registry_.add_replicated(replica.parameters()[index].tensor(),
                               {number, index, replica.options().check_drift});
    }
  }
}

// Collective, as the handshake needs the same replicas on all ranks.
void DataParallel::release_unused_replicas() {
  if (replicas_.empty()) return;
  std::vector<std::int64_t> in_use;
  in_use.reserve(replicas_.size());
  for (Replica* replica : replicas_) {
    replica->drop_abandoned_module();
    in_use.push_back(replica->is_in_use() ? 1 : 0);
  }
  all_reduce(group(), in_use, Op::kMax, "the search for models that are no longer used");
  for (std::size_t number = in_use.size(); number-- > 0;) {
    if (in_use[number] != 0) continue;
    finite_check_.forget(*replicas_[number]);
    skipper_.forget(*replicas_[number]);
    replicas_[number]->release();
    replicas_.erase(replicas_.begin() + static_cast<std::ptrdiff_t>(number));
  }
  registry_.remove_destroyed_tensors();
  register_replicas();
}

void DataParallel::on_step(std::int64_t step) {
  // The last model's optimizer often lives until the next model has been replicated.
  if (std::exchange(has_new_replica_, false) && replicas_.size() > 1) release_unused_replicas();
  for (Replica* replica : replicas_) replica->has_seen_a_step = true;
  skipper_.on_step(step);
  finite_check_.on_step(step);
}

FsdpScheduler::Block DataParallel::shard(torch::nn::Module& block) {
  require_not_replicated(describe(block));
  return std::make_shared<FsdpBlock>(block, group(), registry_, fsdp_.next_block_number());
}

void DataParallel::backward(const at::Tensor& loss, const BackwardOptions& options,
                            std::optional<double> loss_scale) {
  RECORD_USER_SCOPE("ctx.backward");
  require_valid(loss, options.weight);
  on_backward_(loss, options.weight);
  if (std::exchange(was_interrupted_, true)) {
    throw Error(
        "an earlier ctx.backward threw, which left the ranks out of step. Let that exception end "
        "the trainer.");
  }
  at::autocast::clear_cache();  // The weights are about to change.
  if (options.weight > 0) finite_check_.on_loss(loss);

  Call call{loss, options, loss_scale.has_value(), graph_of(loss)};
  const Graph& graph = call.graph;
  call.state = {.weight = options.weight,
                .is_extra_term = options.extra_term,
                .sync = options.sync,
                .loss_scale = loss_scale.value_or(1),
                .loss_has_graph = loss.requires_grad(),
                .has_collective_nodes = !graph.collective_nodes.empty(),
                .others_need_gradients = std::ranges::any_of(graph.collective_nodes,
                                                             &CollectiveNode::couples_empty_ranks),
                .has_hooks = !graph.nodes_with_hooks.empty() || graph.has_custom_functions};
  if (call.state.needs_handshake() || options.weight > 0) {
    describe_replicas(std::move(call.graph.leaves), call);
    call.plan = plan_backward(call.state, handshake(call));
    call.schedule.deferred_scale = call.plan.deferred_scale;
    begin_replicas(call);
    run_autograd(call);
    end_replicas(call);
  }
  was_interrupted_ = false;
  world_.heartbeat();
}

void DataParallel::describe_replicas(Tensors leaves, Call& call) {
  const auto& only = call.options.only;
  std::vector<ReplicaState>& states = call.state.replicas;
  for (const Replica* replica : replicas_) {
    const auto is_this = [&](const Replica& listed) { return &listed == replica; };
    states.push_back({.parameters = std::vector<ParameterState>(replica->parameters().size()),
                      .is_allowed = only.empty() || std::ranges::any_of(only, is_this),
                      .find_unused = replica->options().find_unused});
  }
  for (at::Tensor& leaf : leaves) {
    if (const auto place = registry_.place_of(leaf)) {
      if (!states[place->replica].is_allowed) continue;
      states[place->replica].parameters[place->parameter].is_reached = true;
      call.replicated_leaves.push_back(std::move(leaf));
    } else if (only.empty()) {
      if (const ShardSpec* sharding = registry_.fsdp_sharding_of(leaf)) {
        throw Error("{} is in no replica. Pass the model that holds its block to ctx.replicate.",
                    sharding->name());
      }
      call.other_leaves.push_back(std::move(leaf));
    }
  }
  // A replica that this call does not concern may hold any gradient, such as a saliency map.
  for (std::size_t index = 0; index < replicas_.size(); ++index) {
    Replica& replica = *replicas_[index];
    const bool may_be_reduced =
        call.state.needs_handshake() && states[index].is_allowed && replica.has_local_gradients();
    if (states[index].counts_samples() || may_be_reduced) replica.inspect();
    replica.describe(states[index]);
  }
}

// The same all-reduce also compares the ranks' calls and generators, and sums the control flags.
std::vector<std::int64_t> DataParallel::handshake(const Call& call) {
  if (!call.state.needs_handshake()) return {};
  registry_.unreduced.require_unchanged();
  const std::array digests{group().checker().digest(), call.schedule.digest(),
                           random_.digest_if_drawn(),
                           std::int64_t{finite_check_.has_finding() ? 1 : 0}};
  std::vector<std::int64_t> totals = handshake_counts(call.state);
  const auto counts = std::ssize(totals);
  totals.insert(totals.end(), digests.begin(), digests.end());
  if (control_.read) std::ranges::copy(control_.read(), std::back_inserter(totals));

  all_reduce(group(), totals, Op::kSum, "ctx.backward");

  const auto sums = totals.begin() + counts;
  if (control_.read) {
    std::copy(sums + digests.size(), totals.end(), control_.totals.emplace().begin());
  }
  if (sums[0] != digests[0] * group().size()) {
    throw Error(
        "the ranks are out of step: since the last backward, those of two nodes have made "
        "different collective calls. Every rank must make the same ones, with tensors of one size "
        "and dtype. On one node, ddplaunch names the calls.");
  }
  if (any_rank_has_weight(totals) && sums[1] != digests[1] * group().size()) {
    throw Error(
        "the ranks' losses come through different calls of Sharded or SyncBatchNorm modules, or of "
        "collectives with gradients, whose backward needs every rank. Compute the loss through the "
        "same ones on all ranks, also where the weight is 0.");
  }
  random_.warn_if_equal(digests[2], sums[2]);
  if (sums[3] > 0) {
    was_interrupted_ = false;  // All ranks throw together, and nothing has started.
    finite_check_.require_finite();
    was_interrupted_ = true;
  }
  return totals;
}

void DataParallel::begin_replicas(Call& call) {
  std::vector<BucketQueue::Source> sources;
  // Buckets wait for the collective nodes, as the ranks would not agree on which is ready first.
  if (call.options.sync && call.state.has_collective_nodes && call.plan.call_weight > 0) {
    sources.push_back(&call.schedule);
    call.schedule.after_last_node = [&] { queue_.submit(&call.schedule, [] {}, /*is_last=*/true); };
  }
  // A module that was replicated later is usually nearer the loss, so its buckets fill first.
  for (std::size_t number = replicas_.size(); number-- > 0;) {
    Replica& replica = *replicas_[number];
    const ReplicaPlan& plan = call.plan.replicas[number];
    if (plan.takes_part && !call.state.replicas[number].counts_samples()) replica.inspect();
    replica.accumulated = plan.accumulated;
    if (!plan.takes_part) continue;
    if (call.options.sync) {
      if (!replica.has_buckets() || plan.trainable_set_has_changed) {
        finite_check_.exempt_infinite_parameters(replica);
      }
      finite_check_.on_reduction(replica);
      replica.prepare_reducer(call.loss, plan.trainable_set_has_changed, queue_);
    }
    require_none_missing(replica, plan, call.graph);
    begin_parameters(replica, call.state.replicas[number], plan, call);
    if (!call.options.sync || replica.reducer() == nullptr) continue;
    replica.reducer()->begin();
    sources.push_back(replica.reducer());
  }
  queue_.expect(sources);
}

void DataParallel::begin_parameters(Replica& replica, const ReplicaState& state,
                                    const ReplicaPlan& plan, Call& call) const {
  const bool is_coupled =
      std::ranges::any_of(call.schedule.nodes(), &CollectiveNode::couples_ranks);
  for (std::size_t index = plan.parameters.size(); index-- > 0;) {
    Parameter& parameter = replica.parameters()[index];
    const bool gets_gradient = plan.parameters[index].gets_gradient;
    const bool needs_zeros = plan.parameters[index].needs_zeros;
    parameter.expect({{.scale = plan.new_gradient_scale * call.plan.deferred_scale,
                       .has_gradient = needs_zeros || state.parameters[index].is_reached,
                       .is_zeros = needs_zeros && !is_coupled}});
    if (call.options.sync) {
      begin_reduction(parameter, plan, group().rank() == 0);
    } else if (gets_gradient) {
      parameter.begin_accumulation();
    }
    if (needs_zeros) call.need_zeros.push_back(parameter.tensor());
    if (!gets_gradient || !parameter.is_fsdp()) continue;
    if (has_gradient_hooks(parameter.tensor())) warn_of_hook(group(), parameter.full_name());
    call.schedule.shard_reductions[id_of(parameter.tensor())] = {
        .scale = plan.new_gradient_scale, .in_bfloat16 = replica.options().exchange_bfloat16};
  }
}

// The gradients of leaves in no replica stay on this rank, and get the same scale with hooks or
// not.
void DataParallel::hook_other_leaves(const Call& call, TemporaryHooks& hooks) {
  const double divisor = call.state.loss_scale / call.plan.deferred_scale;
  for (const at::Tensor& leaf : call.other_leaves) {
    registry_.unreduced.add(
        leaf, fmt::format("a tensor of shape {} that is in no replica", leaf.sizes().vec()),
        LocalBecause::kNotReplicated);
    if (divisor == 1 || call.loss.is_leaf()) continue;
    hooks.change_gradients(*accumulator_of(leaf),
                           [divisor](const at::Tensor& gradient) { return gradient / divisor; });
  }
}

void DataParallel::run_autograd(Call& call) {
  Tensors roots = call.need_zeros;
  Tensors targets;  // An empty list means every leaf.
  if (!call.options.only.empty()) {
    targets = roots;
    targets.insert(targets.end(), call.replicated_leaves.begin(), call.replicated_leaves.end());
  }
  const bool has_leaves = !call.replicated_leaves.empty() || !call.other_leaves.empty();
  const bool has_samples = call.plan.call_weight > 0;
  // With weight 0 autograd does not start at the loss, since 0 times NaN is NaN. But this rank's
  // part of SyncBatchNorm's statistics still affects the other ranks' losses.
  if (call.options.weight == 0 && has_samples && has_leaves) {
    for (CollectiveNode* node : call.schedule.nodes()) {
      if (node->couples_ranks()) roots.push_back(root_at(*node));
    }
  }
  Tensors gradients;
  for (const at::Tensor& root : roots) gradients.push_back(zeros_for(root.sizes(), root.options()));
  if (call.options.weight > 0 && has_leaves) {
    roots.push_back(call.loss);
    gradients.push_back(filled_like(call.loss, call.plan.loss_gradient));
  }

  TemporaryHooks hooks;
  if (call.state.loss_scale != 1) {
    for (auto* node : call.graph.nodes_with_hooks)
      hooks.hide_loss_scale(*node, call.state.loss_scale);
  }
  if (has_samples) hook_other_leaves(call, hooks);

  // The trainer may still be in an autocast scope, but backward must follow forward's dtypes.
  const SkipDispatchKeys no_autocast(c10::autocast_dispatch_keyset);
  if (!roots.empty()) {
    torch::autograd::backward(roots, gradients, call.options.retain_graph, /*create_graph=*/false,
                              targets);
  }
  const at::NoGradGuard no_grad;
  if (has_samples) call.schedule.run_remaining_with_zeros();
}

void DataParallel::end_replicas(const Call& call) {
  fsdp_.finish_backward();
  TORCH_INTERNAL_ASSERT(queue_.all_have_started(),
                        "a backward ended with buckets that were never ready");
  std::vector<Replica*> may_skip;
  for (std::size_t number = 0; number < replicas_.size(); ++number) {
    Replica& replica = *replicas_[number];
    const ReplicaPlan& plan = call.plan.replicas[number];
    if (!plan.takes_part) continue;
    if (call.options.sync && replica.reducer() != nullptr) replica.reducer()->finish();
    for (std::size_t index = 0; index < plan.parameters.size(); ++index) {
      Parameter& parameter = replica.parameters()[index];
      parameter.expect(std::nullopt);
      if (!call.options.sync) {
        if (plan.parameters[index].gets_gradient) parameter.end_accumulation();
      } else if (call.state.replicas[number].parameters[index].is_trainable) {
        if (parameter.has_sparse_gradient()) reduce_sparse_gradient(group(), parameter.tensor());
        parameter.end_reduction(plan.parameters[index].is_used || !replica.options().find_unused);
      }
    }
    if (call.options.sync && replica.options().buffers == Buffers::kRank0) {
      replica.buffer_sync().broadcast(plan.has_resized_buffers);
    }
    if (replica.options().non_finite == NonFinite::kSkip) may_skip.push_back(&replica);
  }
  // A loss scaler must see the overflow, and skips the step itself.
  if (call.options.sync && !call.has_loss_scaler) skipper_.after_reduction(may_skip);
}

}  // namespace ddplaunch
