#include "worker/comm/device_progress.h"

#include <ATen/DeviceAccelerator.h>

#include <chrono>

#include "worker/device/device.h"

namespace ddplaunch {
namespace {

constexpr std::chrono::milliseconds kBetweenLooks(100);

}  // namespace

DeviceProgress::DeviceProgress(const Lockstep& lockstep, c10::Device device)
    : lockstep_(lockstep),
      watcher_([this, device](const std::stop_token& stop) { watch(stop, device); }) {}

void DeviceProgress::note_call(std::uint64_t number, c10::Device device) {
  c10::Event event(device.type());
  event.record(at::accelerator::getCurrentStream(device.index()));
  const std::scoped_lock lock(mutex_);
  pending_.push_back({number, std::move(event)});
}

void DeviceProgress::watch(const std::stop_token& stop, c10::Device device) try {
  adopt_thread(device);
  std::unique_lock lock(mutex_);
  while (!stopping_.wait_for(lock, stop, kBetweenLooks, [&] { return stop.stop_requested(); })) {
    while (!pending_.empty() && pending_.front().input_is_ready.query()) pending_.pop_front();
    lockstep_.board().set_unreached_call(lockstep_.seat(),
                                         pending_.empty() ? 0 : pending_.front().number);
  }
} catch (const c10::Error&) {
  return;  // The GPU has failed, and the training thread gets the same error.
}

}  // namespace ddplaunch
