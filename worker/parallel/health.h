#pragma once

#include <chrono>
#include <cstdint>

#include "worker/metrics/stragglers.h"
#include "worker/parallel/data_parallel.h"

namespace ddplaunch {

// Now and then compares the ranks' weights, and their pace.
class HealthWatch {
 public:
  HealthWatch(const Group& group, const DataParallel& parallel)
      : group_(group), parallel_(parallel) {}

  // Collective at steps 1 and 10, and at every hundredth. Throws a RankError if weights differ.
  void on_step(std::int64_t step);

 private:
  Stragglers::Period take_period();

  const Group& group_;
  const DataParallel& parallel_;
  Stragglers stragglers_;
  std::int64_t last_step_ = 0;
  std::chrono::nanoseconds work_clock_{};  // It stands still while the rank waits for others.
  std::chrono::nanoseconds waited_for_device_{};
};

}  // namespace ddplaunch
