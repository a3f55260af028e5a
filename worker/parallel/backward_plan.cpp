#include "worker/parallel/backward_plan.h"

#include <algorithm>
#include <cmath>

#include "common/error.h"

namespace ddplaunch {
namespace {

using Totals = std::span<const std::int64_t>;

// A weight is sent as its whole part and two parts of 40 bits after the point. Integers add up to
// the same bits in any order.
constexpr std::size_t kWeightCounts = 3;
constexpr double kPartOfAWeight = 0x1p40;

void add_weight(double weight, std::vector<std::int64_t>& counts) {
  for (std::size_t part = 0; part < kWeightCounts; ++part) {
    counts.push_back(static_cast<std::int64_t>(weight));
    weight = (weight - std::floor(weight)) * kPartOfAWeight;
  }
}

double weight_at(Totals totals, std::size_t first) {
  double weight = 0;
  for (std::size_t part = kWeightCounts; part-- > 0;) {
    weight = static_cast<double>(totals[first + part]) + weight / kPartOfAWeight;
  }
  return weight;
}

// The counts of one replica. The last is repeated for each parameter, if counts_uses() is true.
enum ReplicaCount : std::uint8_t {
  kWantsReduction = 0,
  kTrainableSetChanged = 1,
  kBuffersResized = 2,
  kHasNominalWeight = 3,
  kWeight = 4,
  kWeightOfExtraTerms = kWeight + kWeightCounts,
  kIsUsed = kWeightOfExtraTerms + kWeightCounts,
};

bool counts_uses(const ReplicaState& replica) {
  return replica.find_unused || std::ranges::any_of(replica.parameters, &ParameterState::is_fsdp);
}

double ratio(double part, double total) { return total == 0 ? 0 : part / total; }

std::vector<ParameterPlan> plan_parameters(const BackwardState& state, const ReplicaState& replica,
                                           Totals totals) {
  std::vector<ParameterPlan> plans;
  for (const ParameterState& parameter : replica.parameters) {
    ParameterPlan plan;
    if (!totals.empty() && counts_uses(replica)) plan.is_used = totals[kIsUsed + plans.size()] > 0;
    // Each rank gets a shard of an FSDP gradient if any rank has used the parameter.
    plan.gets_gradient = parameter.is_fsdp && !totals.empty()
                             ? plan.is_used
                             : parameter.is_reached && (state.weight > 0 || !state.sync);
    if (state.sync && parameter.is_trainable) {
      plan.needs_zeros = !plan.gets_gradient && !parameter.is_fsdp && !parameter.is_sparse;
      plan.is_missing = !replica.find_unused && state.weight > 0 && !parameter.is_reached &&
                        !parameter.has_local_gradient;
    }
    plans.push_back(plan);
  }
  return plans;
}

ReplicaPlan plan_accumulation(const BackwardState& state, const ReplicaState& replica,
                              Totals totals, double call_weight) {
  const bool others_take_part = !totals.empty() && totals[kWantsReduction] > 0;
  if (call_weight == 0 || !(replica.counts_samples() || (replica.is_allowed && others_take_part))) {
    return {.accumulated = replica.accumulated};
  }
  // The total weight is not known yet. Dividing by the first keeps half precision in range.
  AccumulatedWeight accumulated = with_this_call(state, replica.accumulated);
  if (accumulated.divisor == 0) accumulated.divisor = call_weight;
  return {.takes_part = true,
          .new_gradient_scale = ratio(call_weight, accumulated.divisor),
          .accumulated = accumulated,
          .parameters = plan_parameters(state, replica, totals)};
}

ReplicaPlan plan_reduction(const BackwardState& state, const ReplicaState& replica, Totals totals,
                           double call_weight) {
  if (totals[kWantsReduction] == 0) {
    const bool goes_on = !replica.is_allowed || replica.has_local_gradients();
    return {.accumulated = goes_on ? replica.accumulated : AccumulatedWeight()};
  }
  if (!replica.is_allowed) {
    throw Error(
        "ctx.backward's .only leaves out a replica that another rank reduces. Give every rank the "
        "same list.");
  }
  // An extra term that comes alone is the mean over its own samples.
  const double counted = weight_at(totals, kWeight);
  const double total = counted > 0 ? counted : weight_at(totals, kWeightOfExtraTerms);
  return {.takes_part = true,
          .trainable_set_has_changed = totals[kTrainableSetChanged] > 0,
          .has_resized_buffers = totals[kBuffersResized] > 0,
          .has_nominal_weight = totals[kHasNominalWeight] > 0,
          .total_weight = total,
          .new_gradient_scale = ratio(call_weight, total),
          .local_gradient_scale = ratio(replica.accumulated.divisor, total),
          .parameters = plan_parameters(state, replica, totals)};
}

// Scaling the loss's own gradient costs no pass over the parameters' gradients. So only replicas
// whose scale differs from the first one's keep a scale of their own. Collective nodes rule that
// out, because they mix the gradients of ranks whose scales differ.
void move_scale_to_loss(const BackwardState& state, BackwardPlan& plan) {
  const auto first = std::ranges::find_if(plan.replicas, &ReplicaPlan::takes_part);
  const bool can_move =
      first != plan.replicas.end() && plan.call_weight > 0 && !state.has_collective_nodes;
  const double common = can_move ? first->new_gradient_scale : 1;
  const double share = ratio(state.weight, plan.call_weight) * common;
  const bool defers = state.has_hooks && share > 0;
  plan.deferred_scale = defers ? share : 1;
  plan.loss_gradient = (defers ? 1 : share) * state.loss_scale;
  for (ReplicaPlan& replica : plan.replicas) {
    double& scale = replica.new_gradient_scale;
    scale = plan.call_weight == 0 ? 1 : scale / common / state.loss_scale;
  }
}

}  // namespace

bool ReplicaState::is_reached() const {
  return std::ranges::any_of(parameters, &ParameterState::is_reached);
}

bool ReplicaState::has_local_gradients() const {
  return std::ranges::any_of(parameters, &ParameterState::has_local_gradient);
}

AccumulatedWeight with_this_call(const BackwardState& state, AccumulatedWeight accumulated) {
  (state.is_extra_term ? accumulated.sum_of_extra_terms : accumulated.sum) += state.weight;
  accumulated.is_nominal = accumulated.is_nominal || state.is_weight_nominal;
  return accumulated;
}

std::vector<std::int64_t> handshake_counts(const BackwardState& state) {
  std::vector<std::int64_t> counts;
  add_weight(state.weight, counts);
  const auto add_flag = [&](bool flag) { counts.push_back(flag ? 1 : 0); };
  for (const ReplicaState& replica : state.replicas) {
    // A last call whose loss skips the replica must still reduce what has been accumulated.
    add_flag(replica.is_reached() || (replica.is_allowed && replica.has_local_gradients() &&
                                      (replica.find_unused || !state.loss_has_graph)));
    add_flag(replica.trainable_set_has_changed);
    add_flag(replica.has_resized_buffers);
    const AccumulatedWeight accumulated = with_this_call(state, replica.accumulated);
    add_flag(accumulated.is_nominal);
    add_weight(accumulated.sum, counts);
    add_weight(accumulated.sum_of_extra_terms, counts);
    if (!counts_uses(replica)) continue;
    for (const ParameterState& parameter : replica.parameters) {
      add_flag(((state.weight > 0 || state.others_need_gradients) && parameter.is_reached) ||
               parameter.has_local_gradient);
    }
  }
  return counts;
}

double nominal_weight_for(Totals totals) {
  return std::ldexp(1, std::ilogb(std::max(1.0, weight_at(totals, 0))));
}

std::vector<std::int64_t> with_nominal_weights(const BackwardState& state,
                                               std::vector<std::int64_t> counts, double weight) {
  std::vector<std::int64_t> nominal;
  add_weight(weight, nominal);
  auto next = std::ranges::copy(nominal, counts.begin()).out;
  for (const ReplicaState& replica : state.replicas) {
    next[kHasNominalWeight] = 1;
    std::ranges::copy(nominal, next + kWeight);
    next += kIsUsed;
    if (!counts_uses(replica)) continue;
    for (const ParameterState& parameter : replica.parameters) {
      *next++ = parameter.is_reached ? 1 : 0;
    }
  }
  return counts;
}

bool any_rank_has_weight(Totals totals) { return weight_at(totals, 0) > 0; }

BackwardPlan plan_backward(const BackwardState& state, Totals totals) {
  BackwardPlan plan{.call_weight =
                        state.has_collective_nodes ? weight_at(totals, 0) : state.weight};
  std::size_t offset = kWeightCounts;
  for (const ReplicaState& replica : state.replicas) {
    const Totals own = totals.empty() ? totals : totals.subspan(offset);
    offset += kIsUsed + (counts_uses(replica) ? replica.parameters.size() : 0);
    plan.replicas.push_back(state.sync ? plan_reduction(state, replica, own, plan.call_weight)
                                       : plan_accumulation(state, replica, own, plan.call_weight));
  }
  if (state.sync && any_rank_has_weight(totals) &&
      std::ranges::none_of(plan.replicas, &ReplicaPlan::takes_part)) {
    throw Error(
        "the loss depends on no replicated parameter, so there is nothing to reduce. Pass the "
        "model to ctx.replicate, and compute the loss with gradients enabled.");
  }
  move_scale_to_loss(state, plan);
  return plan;
}

}  // namespace ddplaunch
