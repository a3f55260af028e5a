#include "worker/device/waits.h"

#include <ATen/DeviceAccelerator.h>

#include <atomic>

namespace ddplaunch {
namespace {

std::atomic<std::chrono::nanoseconds::rep> nanoseconds_waited = 0;

template <class Wait>
void time_wait(Wait wait) {
  const auto start = std::chrono::steady_clock::now();
  wait();
  nanoseconds_waited += std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

void synchronize(c10::Device device) {
  if (device.is_cpu()) return;
  time_wait([&] { at::accelerator::synchronizeDevice(device.index()); });
}

void synchronize_stream(c10::Device device) {
  if (device.is_cpu()) return;
  time_wait([&] { at::accelerator::getCurrentStream(device.index()).synchronize(); });
}

void synchronize(const c10::Event& event) {
  time_wait([&] { event.synchronize(); });
}

std::chrono::nanoseconds time_waited_for_device() {
  return std::chrono::nanoseconds(nanoseconds_waited);
}

}  // namespace ddplaunch
