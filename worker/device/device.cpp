#include "worker/device/device.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "common/error.h"
#include "common/log.h"
#include "common/units.h"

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

std::atomic<std::chrono::nanoseconds::rep> nanoseconds_waited = 0;

template <class Wait>
void time_wait(Wait wait) {
  const auto start = std::chrono::steady_clock::now();
  wait();
  nanoseconds_waited += std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
}

// We read the peak, because a freed tensor's memory stays in the allocator's cache.
std::int64_t peak_tensor_bytes(c10::Device device) {
  if (device.is_cpu()) return 0;
  c10::DeviceAllocator* allocator = at::getDeviceAllocator(device.type());
  // Before its first use, the allocator throws when it is asked for statistics.
  if (!allocator->initialized()) return 0;
  return allocator->getDeviceStats(device.index()).allocated_bytes[0].peak;
}

}  // namespace

PinnedDevice pin_device(const Settings& settings, int local_rank) {
  const DeviceKind kind = device_implied_by(settings);
  if (kind == DeviceKind::kCpu) return {c10::kCPU, "they were asked for"};
  // A CUDA build names CUDA as its accelerator even where there is no GPU, so count them.
  const auto type = at::accelerator::getAccelerator();
  const int count = type ? at::accelerator::deviceCount() : 0;
  if (!type || count == 0) {
    const char* reason = type ? "CUDA finds no GPU" : "this LibTorch has no CUDA";
    if (kind == DeviceKind::kAuto) return {c10::kCPU, reason};
    throw Error(kExitUsage, "GPUs were asked for, but {}. {}, or run with --device cpu.", reason,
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

void synchronize(c10::Device device) {
  if (device.is_cpu()) return;
  time_wait([&] { at::accelerator::synchronizeDevice(device.index()); });
}

void synchronize_stream(c10::Device device) {
  if (device.is_cpu()) return;
  time_wait([&] { at::accelerator::getCurrentStream(device.index()).synchronize(); });
}

void synchronize(const c10::Event& event) {
  if (!event.query()) time_wait([&] { event.synchronize(); });
}

std::chrono::nanoseconds time_waited_for_device() {
  return std::chrono::nanoseconds(nanoseconds_waited);
}

void PlacementAudit::run(const std::vector<c10::Device>& own, std::string_view when) {
  const auto type = at::accelerator::getAccelerator();
  if (!type) return;
  const auto& hooks = at::globalContext().getAcceleratorHooksInterface(type);
  for (c10::DeviceIndex index = 0; index < at::accelerator::deviceCount(); ++index) {
    const c10::Device device(*type, index);
    if (std::ranges::count(own, device) > 0 || !hooks.hasPrimaryContext(index)) continue;
    const std::int64_t bytes = peak_tensor_bytes(device);
    const auto [reported, is_new] = reported_bytes_.emplace(index, bytes);
    if (!is_new && std::exchange(reported->second, bytes) >= bytes) continue;

    const std::string finding = fmt::format(
        "{}, rank {} has a context on {} and has held {} of tensors there, but its own device is "
        "{}. A context alone takes hundreds of MiB. Use ctx.device() for every tensor, on your own "
        "threads and in torch::load too.",
        when, rank_, device.str(), format_bytes(bytes), own.front().str());
    if (strict_) throw Error("{}", finding);
    log_warning(finding);
  }
}

proto::PeakMemory peak_memory(const std::vector<c10::Device>& own) {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  proto::PeakMemory peak{.host_bytes = usage.ru_maxrss * 1024};
  for (const c10::Device device : own) peak.device_bytes += peak_tensor_bytes(device);
  return peak;
}

}  // namespace ddplaunch
