#include "worker/device/device.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>

#include <utility>

#include "common/error.h"

namespace ddplaunch {
namespace {

int choose_index(const Settings& settings, int local_rank, int visible) {
  const std::vector<int>& listed = settings.devices;
  const int first = local_rank * settings.gpus_per_rank;
  if (listed.empty()) {
    // A scheduler may show each task only its own GPUs. claim_devices finds out if it has not.
    if (visible == settings.gpus_per_rank) return 0;
    if (first + settings.gpus_per_rank <= visible) return first;
    throw Error(kExitUsage,
                "local rank {} needs a GPU of its own, but CUDA shows only {}. Start fewer ranks "
                "on this node, or list more GPUs in CUDA_VISIBLE_DEVICES.",
                local_rank, visible);
  }
  if (first >= std::ssize(listed)) {
    throw Error(kExitUsage,
                "local rank {} needs a GPU of its own, but DDPLAUNCH_DEVICES lists only {}. List "
                "one for each rank on this node.",
                local_rank, listed.size());
  }
  const int index = listed[static_cast<std::size_t>(first)];
  if (index < visible) return index;
  throw Error(kExitUsage,
              "local rank {} is to take GPU {}, but CUDA shows only GPUs 0 to {}. Count among "
              "those that CUDA_VISIBLE_DEVICES shows.",
              local_rank, index, visible - 1);
}

}  // namespace

PinnedDevice pin_device(const Settings& settings, int local_rank) {
  const DeviceKind kind = device_implied_by(settings);
  if (kind == DeviceKind::kCpu) return {c10::kCPU, "they were asked for"};
  // A CUDA build names CUDA as its accelerator even where there is no GPU, so count them.
  const auto type = at::accelerator::getAccelerator();
  const int count = type ? at::accelerator::deviceCount() : 0;
  if (!type || count == 0) {
    const char* obstacle = type ? "CUDA finds no GPU" : "this LibTorch has no CUDA";
    if (kind == DeviceKind::kAuto) return {c10::kCPU, obstacle};
    throw Error(kExitUsage, "GPUs were asked for, but {}. {}, or run with --device cpu.", obstacle,
                type ? "Check the driver's version and CUDA_VISIBLE_DEVICES"
                     : "Build with scripts/install --cuda");
  }
  const c10::Device device(
      *type, static_cast<c10::DeviceIndex>(choose_index(settings, local_rank, count)));
  at::accelerator::setDeviceIndex(device.index());
  at::globalContext().lazyInitDevice(*type);
  return {device, fmt::format("CUDA shows {}", count)};
}

void adopt_thread(c10::Device device) {
  thread_local bool adopted = false;
  if (device.is_cpu() || std::exchange(adopted, true)) return;
  if (at::accelerator::getDeviceIndex() == 0) at::accelerator::setDeviceIndex(device.index());
}

}  // namespace ddplaunch
