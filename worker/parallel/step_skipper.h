#pragma once

#include <unordered_map>
#include <vector>

#include "worker/parallel/replica.h"

namespace ddplaunch {

// Carries out NonFinite::kSkip. The optimizer takes no step if there are no gradients.
class StepSkipper {
 public:
  StepSkipper(const ProcessGroup& group, ParameterRegistry& registry)
      : group_(group), registry_(registry) {}

  // Collective, after a reduction. If a gradient is not finite, it drops the replicas' gradients
  // until the end of the step, and takes what is not finite out of their buffers.
  void after_reduction(const std::vector<Replica*>& replicas);
  void on_step(std::int64_t step);
  // The values that buffers fall back to. Call it while they are good.
  void remember_buffers(const Replica& replica);
  void forget(const Replica& replica) { good_buffers_.erase(&replica); }

 private:
  void repair_buffers(const Replica& replica);

  const ProcessGroup& group_;
  ParameterRegistry& registry_;
  std::unordered_map<const Replica*, Tensors> good_buffers_;
  bool is_skipping_ = false;
  int reductions_dropped_ = 0;  // In a row.
};

}  // namespace ddplaunch
