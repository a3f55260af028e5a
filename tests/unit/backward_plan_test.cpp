#include "worker/parallel/backward_plan.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>

#include "tests/support/error_from.h"

namespace ddplaunch {
namespace {

const ParameterState kReached{.is_reached = true};

// Plays the handshake, and returns each rank's plan.
std::vector<BackwardPlan> plan_on_ranks(const std::vector<BackwardState>& ranks) {
  std::vector<std::int64_t> totals;
  for (const BackwardState& state : ranks) {
    if (!state.needs_handshake()) continue;
    const std::vector<std::int64_t> counts = handshake_counts(state);
    totals.resize(counts.size());
    std::ranges::transform(totals, counts, totals.begin(), std::plus());
  }
  std::vector<BackwardPlan> plans;
  plans.reserve(ranks.size());
  for (const BackwardState& state : ranks) plans.push_back(plan_backward(state, totals));
  return plans;
}

BackwardState one_replica(double weight, const ReplicaState& replica) {
  return {.replicas = {replica}, .weight = weight};
}

// One number on each rank stands for .grad(). Ranks accumulate different numbers of times.
TEST(BackwardPlan, GivesTheWeightedMeanOverRanksAndAccumulatedCalls) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 500; ++trial) {
    double weighted_sum = 0;
    double total_weight = 0;
    const auto contribution = [&](const BackwardState& state, const BackwardPlan& plan) {
      const auto gradient = static_cast<double>(random() % 100);
      weighted_sum += state.weight * gradient;
      total_weight += state.weight;
      return gradient * plan.loss_gradient * plan.deferred_scale *
             plan.replicas[0].new_gradient_scale;
    };
    std::vector<BackwardState> ranks(1 + random() % 4, one_replica(0, {{kReached}}));
    std::vector<double> local(ranks.size());
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      BackwardState& state = ranks[rank];
      state.loss_scale = trial % 2 == 0 ? 1 : 1024;
      state.has_hooks = random() % 2 == 0;
      state.sync = false;
      for (auto calls = random() % 3; calls > 0; --calls) {
        state.weight = static_cast<double>(random() % 5) * (trial % 3 == 0 ? 1e-4 : 1);
        const BackwardPlan plan = plan_on_ranks({state})[0];
        local[rank] += contribution(state, plan);
        state.replicas[0].accumulated = plan.replicas[0].accumulated;
      }
      state.sync = true;
      state.weight = static_cast<double>(random() % 5) * (trial % 3 == 0 ? 1e-4 : 1);
    }
    const std::vector<BackwardPlan> plans = plan_on_ranks(ranks);
    double sum = 0;
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      sum += local[rank] * plans[rank].replicas[0].local_gradient_scale;
      sum += contribution(ranks[rank], plans[rank]);
      ASSERT_EQ(plans[rank].replicas[0].accumulated.sum, 0);
    }
    ASSERT_NEAR(sum, total_weight == 0 ? 0 : weighted_sum / total_weight, 1e-9) << trial;
  }
}

TEST(BackwardPlan, ScalesTheLossAndNotEachGradient) {
  const auto plans = plan_on_ranks({one_replica(1, {{kReached}}), one_replica(3, {{kReached}})});
  EXPECT_EQ(plans[1].loss_gradient, 0.75);
  EXPECT_EQ(plans[1].replicas[0].new_gradient_scale, 1);
}

TEST(BackwardPlan, ARankWithNoSamplesGivesZerosAndIsNotBlamed) {
  const ReplicaState unreached{{{}, {.is_trainable = false}, {.is_sparse = true}}};
  const auto plans =
      plan_on_ranks({one_replica(2, {{kReached, {.is_trainable = false}, {.is_sparse = true}}}),
                     one_replica(0, unreached)});
  const std::vector<ParameterPlan>& empty_rank = plans[1].replicas[0].parameters;
  EXPECT_TRUE(empty_rank[0].needs_zeros);
  EXPECT_FALSE(empty_rank[1].needs_zeros || empty_rank[2].needs_zeros);
  EXPECT_TRUE(std::ranges::none_of(empty_rank, &ParameterPlan::is_missing));
  EXPECT_FALSE(plans[0].replicas[0].parameters[1].is_missing);
  EXPECT_TRUE(plans[0].replicas[0].parameters[2].is_missing);
}

TEST(BackwardPlan, AllRanksReduceAnFsdpParameterThatOneHasUsed) {
  const ParameterState shard{.is_fsdp = true};
  std::vector ranks(2, one_replica(1, {.parameters = {shard, shard}, .find_unused = true}));
  for (BackwardState& state : ranks) state.has_collective_nodes = true;
  ranks[0].replicas[0].parameters[0].is_reached = true;
  const BackwardPlan plan = plan_on_ranks(ranks)[1];
  EXPECT_EQ(plan.call_weight, 2);
  EXPECT_TRUE(plan.replicas[0].parameters[0].gets_gradient);
  EXPECT_FALSE(plan.replicas[0].parameters[1].gets_gradient);
  EXPECT_FALSE(plan.replicas[0].parameters[1].is_used);
}

TEST(BackwardPlan, AReplicaThatNoLossReachesKeepsWhatItHasAccumulated) {
  const ReplicaState waiting{.parameters = {{.has_local_gradient = true}},
                             .accumulated = {.sum = 4, .divisor = 2}};
  const BackwardPlan plan = plan_on_ranks({{.replicas = {waiting, {{kReached}}}}})[0];
  EXPECT_FALSE(plan.replicas[0].takes_part);
  EXPECT_EQ(plan.replicas[0].accumulated.sum, 4);
  EXPECT_TRUE(plan.replicas[1].takes_part);
}

TEST(BackwardPlan, RefusesWhatCannotBeReduced) {
  EXPECT_THAT(error_from([] { plan_on_ranks({one_replica(1, {{ParameterState()}})}); }),
              testing::HasSubstr("no replicated parameter"));
  const ReplicaState left_out{.parameters = {{}}, .is_allowed = false};
  EXPECT_THAT(
      error_from([&] { plan_on_ranks({one_replica(1, {{kReached}}), one_replica(1, left_out)}); }),
      testing::HasSubstr(".only leaves out"));
}

}  // namespace
}  // namespace ddplaunch
