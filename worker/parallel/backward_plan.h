#pragma once

#include <cstdint>
#include <span>
#include <vector>

// Decides what one ctx.backward does. This file uses no tensor, and does not communicate.
//
// Before a backward, the ranks add up their handshake_counts() in one small all-reduce: the
// handshake. From the totals, ranks whose graphs differ still plan the same collectives.
namespace ddplaunch {

// The weights of the calls with .sync = false since a replica's last reduction.
struct AccumulatedWeight {
  double sum = 0;
  double sum_of_extra_terms = 0;
  double divisor = 0;       // .grad() holds Σ weight·gradient / divisor.
  bool is_nominal = false;  // The sums have a 1 for each weight that is on the device.
};

struct ParameterState {
  bool is_reached = false;  // By this rank's loss.
  bool is_trainable = true;
  bool is_fsdp = false;
  bool is_sparse = false;
  bool has_local_gradient = false;  // From a call with .sync = false.
};

struct ReplicaState {
  std::vector<ParameterState> parameters;
  bool is_allowed = true;  // By BackwardOptions::only.
  bool find_unused = false;
  bool trainable_set_has_changed = false;
  bool has_resized_buffers = false;
  AccumulatedWeight accumulated{};

  bool is_reached() const;
  bool has_local_gradients() const;
  // With find_unused, a call's samples count in the mean even if its loss skips the replica.
  bool counts_samples() const { return is_allowed && (find_unused || is_reached()); }
};

// What one rank knows before the handshake.
struct BackwardState {
  std::vector<ReplicaState> replicas{};
  double weight = 1;
  bool is_weight_nominal = false;  // It is 1, as the true one is on the device.
  bool is_extra_term = false;
  bool sync = true;
  double loss_scale = 1;
  bool loss_has_graph = true;
  bool has_collective_nodes = false;
  bool others_need_gradients = false;  // Of this rank's parameters, even if its weight is 0.
  bool has_hooks = false;              // Or other code of the trainer's that sees gradients.

  bool needs_handshake() const { return sync || has_collective_nodes; }
};

struct ParameterPlan {
  bool gets_gradient = false;
  bool needs_zeros = false;  // The loss gives it no gradient, but its bucket waits for one.
  bool is_missing = false;   // The loss does not reach it, and that is the trainer's mistake.
  bool is_used = true;       // By any rank, in this call or an accumulated one.
};

struct ReplicaPlan {
  bool takes_part = false;
  bool trainable_set_has_changed = false;  // On any rank.
  bool has_resized_buffers = false;        // On any rank.
  bool has_nominal_weight = false;  // On any rank, so the reduced gradients need a correction.
  double total_weight = 0;          // What a reduction divides by.
  double new_gradient_scale = 1;    // For the gradients that autograd computes now.
  double local_gradient_scale = 1;  // For the accumulated gradients, before they are summed.
  AccumulatedWeight accumulated{};  // After this call.
  std::vector<ParameterPlan> parameters{};
};

struct BackwardPlan {
  // The sample count that autograd's gradients are averaged over. It is that of all ranks if the
  // graph has collective nodes, which mix the ranks' gradients, and otherwise this rank's.
  double call_weight = 0;
  double loss_gradient = 0;  // Autograd starts from this value.
  // Hooks must see the loss's own gradient. The rest of loss_gradient is then this factor, which is
  // applied to whatever leaves this rank's graph.
  double deferred_scale = 1;
  std::vector<ReplicaPlan> replicas{};
};

// The handshake can add weights from the first to the second, and 0.
inline constexpr double kMinWeight = 1e-12;
inline constexpr double kMaxWeight = 1e15;

AccumulatedWeight with_this_call(const BackwardState& state, AccumulatedWeight accumulated);

std::vector<std::int64_t> handshake_counts(const BackwardState& state);

// A static graph plans without the other ranks' counts. It takes every total weight to be one power
// of two. The choice of that changes no bit of the result, and only keeps half precision in range.
double nominal_weight_for(std::span<const std::int64_t> totals);
std::vector<std::int64_t> with_nominal_weights(const BackwardState& state,
                                               std::vector<std::int64_t> counts, double weight);

bool any_rank_has_weight(std::span<const std::int64_t> totals);

// `totals` is empty unless state.needs_handshake(). Throws Error if no plan can be right.
BackwardPlan plan_backward(const BackwardState& state, std::span<const std::int64_t> totals);

}  // namespace ddplaunch
