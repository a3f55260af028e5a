#pragma once

#include <chrono>
#include <cstdint>

#include "worker/metrics/stragglers.h"
#include "worker/parallel/data_parallel.h"

namespace ddplaunch {

// Periodically checks that the ranks' weights are equal, and that no rank is a straggler.
class HealthCheck {
 public:
  HealthCheck(const ProcessGroup& group, const StatusReporter& status, const DataParallel& parallel)
      : group_(group), status_(status), parallel_(parallel) {}

  // Collective at steps 1 and 10, and at every hundredth. Throws a RankError if weights differ.
  void on_step(std::int64_t step);

 private:
  Stragglers::Period take_period();

  const ProcessGroup& group_;
  const StatusReporter& status_;
  const DataParallel& parallel_;
  Stragglers stragglers_;
  std::int64_t last_step_ = 0;
  std::chrono::nanoseconds work_clock_{};  // This clock stops while the rank waits for others.
  std::chrono::nanoseconds waited_for_device_{};
};

}  // namespace ddplaunch
