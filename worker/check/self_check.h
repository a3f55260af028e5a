#pragma once

#include <ddplaunch/context.h>

#include <chrono>
#include <string_view>

#include "worker/comm/world.h"
#include "worker/status/launcher_link.h"

namespace ddplaunch {

// One rank's part of `ddplaunch check`. It reports each check that it passes to the launcher. The
// check that has failed or hangs is therefore the next one in proto::kChecks.
class SelfCheck {
 public:
  explicit SelfCheck(const LauncherLink& link) : link_(link) {}

  // Collective. Runs the checks from "start" to "placement", and throws at the first that fails.
  void run(Context& ctx, World& world);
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
// In two subgroups: reduce-scatter, all-to-all, send and receive.
void check_groups(World& world);
proto::AllReduceTime time_all_reduce(const ProcessGroup& group, std::int64_t bytes);
// Trains a small network. Its first gradient must be that of one process on the host, its loss must
// fall, and the replicas must end with the same bits.
void check_training(Context& ctx);
// Takes a step with tensor-parallel layers in a Sharded block, on as many axes as the ranks allow.
// The result must be that of one process on the host.
void check_mesh(Context& ctx, World& world);

}  // namespace ddplaunch
