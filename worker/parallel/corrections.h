#pragma once

#include <vector>

#include "worker/comm/collectives.h"
#include "worker/parallel/replica.h"

namespace ddplaunch {

// A plan cannot know weights or a loss scale that are on the device. It then takes nominal ones,
// and one factor for each replica corrects the reduced gradients. The true weights are summed on
// the device while backward runs.
class Corrections {
 public:
  // Collective. `signals` are more numbers to sum in the same call. `loss_scale` may be undefined.
  Corrections(const ProcessGroup& group, const std::vector<Replica*>& replicas,
              const BackwardState& state, const BackwardPlan& plan, at::Tensor loss_scale,
              const std::vector<double>& signals);

  // Undefined if the replica's gradients are right already.
  at::Tensor factor_for(std::size_t replica);
  at::Tensor sums_of_signals();

 private:
  struct Weight {
    std::int64_t place = -1;  // Among the sums.
    double nominal = 0;
  };

  const at::Tensor& sums();

  at::Tensor loss_scale_;
  std::vector<Weight> weights_;
  std::int64_t first_signal_ = 0;
  PendingReduction pending_;
  at::Tensor sums_;
};

}  // namespace ddplaunch
