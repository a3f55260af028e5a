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
  struct Checksums {
    std::int64_t step;
    int steps_left;
    std::vector<std::string> names{};
    std::vector<float> rates{};  // Shards cannot be compared, but their learning rates can.
    std::vector<const ProcessGroup*> copies{};  // The ranks on which each should be equal.
    std::optional<Download> sums{};
  };

  Checksums start_checksums(std::int64_t step) const;
  void compare(const Checksums& due);
  // Has an int for each parameter. A checksum counts only if `group` has the parameter's copies.
  std::string checksums_for(const ProcessGroup& group, const Checksums& due) const;
  Stragglers::Period take_period();

  const ProcessGroup& group_;
  const StatusReporter& status_;
  const DataParallel& parallel_;
  Stragglers stragglers_;
  std::optional<Checksums> pending_;
  std::int64_t last_step_ = 0;
  std::chrono::nanoseconds work_clock_{};  // This clock stops while the rank waits for others.
  std::chrono::nanoseconds waited_for_device_{};
};

}  // namespace ddplaunch
