#pragma once

#include <deque>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "worker/device/transfers.h"
#include "worker/parallel/replica.h"

namespace ddplaunch {

// Finds the first step after which a weight is NaN or infinite. It looks after every step, but it
// neither communicates nor waits for a GPU until it has found something.
class FiniteCheck {
 public:
  FiniteCheck(const ProcessGroup& group, const std::vector<Replica*>& replicas)
      : group_(group), replicas_(replicas) {}

  // Call it before a replica's first reduction. Parameters that hold infinity already, as masks do,
  // are never checked.
  void exempt_infinite_parameters(const Replica& replica);
  void on_loss(const at::Tensor& loss);
  // The replica's weights are about to be trained.
  void on_reduction(const Replica& replica);
  void on_step(std::int64_t step);
  void resume_at(std::int64_t step) { step_ = step; }

  // Also looks at what on_step() has left for later.
  void check_all() { check(/*is_thorough=*/true); }
  // Whether this rank has a reason to call require_finite().
  bool has_finding();
  // Both throw PermanentFailure unless the weights are finite by now. The first is collective.
  void require_finite();
  void require_finite_on_this_rank();

  void forget(const Replica& replica);

 private:
  struct Finding {
    std::int64_t step;
    const Parameter* parameter;
  };
  // The norms of some parameters, on their way from a device.
  struct Pending {
    std::int64_t step;
    std::vector<const Parameter*> parameters;
    Download norms;
  };

  void check(bool is_thorough);
  void start_on_devices(const std::vector<const Parameter*>& parameters);
  void collect(bool wait);
  std::optional<Finding> take_confirmed();
  bool had_bad_loss(std::int64_t step) const;

  const ProcessGroup& group_;
  const std::vector<Replica*>& replicas_;
  std::int64_t step_ = 0;
  std::unordered_set<const Replica*> trained_;  // Since the last check.
  std::unordered_set<const Parameter*> exempt_;
  std::deque<std::pair<std::int64_t, at::Tensor>> losses_;  // Each with its step.
  std::deque<Pending> pending_;
  std::vector<Finding> findings_;
};

}  // namespace ddplaunch
