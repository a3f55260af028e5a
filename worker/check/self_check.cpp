#include "worker/check/self_check.h"

#include <torch/version.h>

#include <utility>

#include "worker/check/collective_checks.h"
#include "worker/check/training_check.h"
#include "worker/comm/backends.h"
#include "worker/device/cuda_facts.h"

namespace ddplaunch {
namespace {

// A small one shows the latency, and one of a bucket's size the bandwidth.
constexpr std::array<std::int64_t, 2> kTimedBytes{1 << 10, 25 << 20};

proto::DeviceInfo equipment_of(const Group& group) {
  const GpuFacts gpu = gpu_facts(group.device()).value_or(GpuFacts());
  return {.host = host_name(),
          .device = group.device().str(),
          .model = gpu.model,
          .uuid = gpu.uuid,
          .backend = std::string(name_of(group.backend())),
          .libtorch = TORCH_VERSION,
          .cuda_runtime = gpu.runtime_version,
          .cuda_driver = gpu.driver_version,
          .nccl = group.backend() == BackendKind::kNccl ? nccl_version() : ""};
}

}  // namespace

void SelfCheck::run(detail::Services& services) {
  const Group& group = services.group;
  link_.send(equipment_of(group));
  pass("start");
  check_all_reduce(group);
  pass("all_reduce");
  check_broadcast(group);
  pass("broadcast");
  check_all_gather(group);
  pass("all_gather");
  check_barrier(group);
  pass("barrier");
  for (const std::int64_t bytes : kTimedBytes) link_.send(time_all_reduce(group, bytes));
  pass("speed");
  check_training(services);
  pass("training");
  link_.send(peak_memory(group.devices()));
  PlacementAudit(group.rank(), /*strict=*/true).run(group.devices(), "after training");
  pass("placement");
  group.lockstep().begin(kEndOfJob);
}

void SelfCheck::pass(std::string_view name) {
  const auto now = std::chrono::steady_clock::now();
  const std::chrono::duration<double> taken = now - std::exchange(last_pass_, now);
  link_.send(proto::CheckPassed{.name = std::string(name), .seconds = taken.count()});
}

}  // namespace ddplaunch
