#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/options.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "worker/graph/turns.h"
#include "worker/parallel/replica.h"

namespace ddplaunch {

// One replica's part in a backward.
struct Role {
  Replica* replica;
  bool allowed;  // By options.only.
  Replica::Reach reach;
  bool reached = false;
  std::size_t ballot_offset = 0;
  std::optional<double> factor{};  // For the loss's gradients. Set if the replica takes part.

  bool takes_part() const { return factor.has_value(); }
  // A find_unused replica that one call skips has still seen that call's samples.
  bool is_concerned() const { return allowed && (reached || replica->finds_unused()); }
};

// One call of ctx.backward, on this rank.
struct BackwardPass {
  const at::Tensor& loss;
  const BackwardOptions& options;
  double loss_scale;
  Turns turns;
  // What the gradients that autograd brings are a mean over. Turns mix the ranks' gradients on the
  // way, so with any it is all ranks' weight, and otherwise this rank's.
  std::int64_t call_weight = options.weight;
  std::vector<Role> roles{};
  std::vector<at::Tensor> replicated_leaves{};
  std::vector<at::Tensor> other_leaves{};

  bool has_turns() const { return !turns.all().empty(); }
  // Gives each replica that takes part its gradients, times its factor, and zeros to `unreached`.
  void run(std::vector<at::Tensor> unreached);
};

}  // namespace ddplaunch
