#pragma once

#include <ddplaunch/context.h>

#include <chrono>
#include <string_view>

#include "worker/comm/process_group.h"
#include "worker/status/launcher_link.h"

namespace ddplaunch {

// One rank's part of `ddplaunch check`. It reports each check that it passes to the launcher. The
// check that has failed or hangs is therefore the next one in proto::kChecks.
class SelfCheck {
 public:
  explicit SelfCheck(const LauncherLink& link) : link_(link) {}

  // Collective. Runs the checks from "start" to "placement", and throws at the first that fails.
  void run(Context& ctx, const ProcessGroup& group);
  void pass(std::string_view name);

 private:
  const LauncherLink& link_;
  std::chrono::steady_clock::time_point last_pass_ = std::chrono::steady_clock::now();
};

// The checks are collective. They use the host and the device, and throw Error at a wrong value.
void check_all_reduce(const ProcessGroup& group);
void check_broadcast(const ProcessGroup& group);
void check_all_gather(const ProcessGroup& group);
void check_barrier(const ProcessGroup& group);
proto::AllReduceTime time_all_reduce(const ProcessGroup& group, std::int64_t bytes);
// Trains a small network. Its first gradient must be that of one process on the host, its loss must
// fall, and the replicas must end with the same bits.
void check_training(Context& ctx);

}  // namespace ddplaunch
