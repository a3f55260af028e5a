#include "worker/check/self_check.h"

#include <torch/version.h>

#include <utility>

#include "worker/comm/backend.h"
#include "worker/comm/collectives.h"
#include "worker/device/cuda_facts.h"
#include "worker/device/device.h"

namespace ddplaunch {
namespace {

// The small size shows the latency. The large size, that of a bucket, shows the bandwidth.
constexpr std::array<std::int64_t, 2> kTimedBytes{1 << 10, 25 << 20};

proto::DeviceInfo device_info_of(const ProcessGroup& group) {
  const GpuFacts gpu = gpu_facts(group.device()).value_or(GpuFacts());
  return {.host = host_name(),
          .device = group.device().str(),
          .model = gpu.model,
          .uuid = gpu.uuid,
          .backend = std::string(name_of(group.backend_kind())),
          .libtorch = TORCH_VERSION,
          .cuda_runtime = gpu.runtime_version,
          .cuda_driver = gpu.driver_version,
          .nccl = group.backend_kind() == BackendKind::kNccl ? nccl_version() : ""};
}

}  // namespace

void SelfCheck::run(Context& ctx, World& world) {
  const ProcessGroup& group = world.group();
  link_.send(device_info_of(group));
  pass("start");
  check_all_reduce(group);
  pass("all_reduce");
  check_broadcast(group);
  pass("broadcast");
  check_all_gather(group);
  pass("all_gather");
  check_barrier(group);
  pass("barrier");
  check_groups(world);
  pass("groups");
  for (const std::int64_t bytes : kTimedBytes) link_.send(time_all_reduce(group, bytes));
  pass("speed");
  check_training(ctx);
  pass("training");
  check_mesh(ctx, world);
  pass("mesh");
  link_.send(peak_memory(group.devices()));
  PlacementAudit(group.rank(), /*strict=*/true).run(group.devices(), "after training");
  pass("placement");
  group.checker().begin(kEndOfJob);
}

void SelfCheck::pass(std::string_view name) {
  const auto now = std::chrono::steady_clock::now();
  const std::chrono::duration<double> taken = now - std::exchange(last_pass_, now);
  link_.send(proto::CheckPassed{.name = std::string(name), .seconds = taken.count()});
}

}  // namespace ddplaunch
