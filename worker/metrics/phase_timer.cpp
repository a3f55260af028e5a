#include "worker/metrics/phase_timer.h"

#include <utility>

#include "worker/device/device.h"

namespace ddplaunch {

void PhaseTimer::end_set_up() {
  if (phase_ == kSetUp) switch_to(kCompute);
}

PhaseTimer::Seconds PhaseTimer::read() {
  switch_to(phase_);
  return seconds_;
}

PhaseTimer::Phase PhaseTimer::switch_to(Phase phase) {
  const auto now = std::chrono::steady_clock::now();
  std::chrono::duration<double> passed = now - std::exchange(since_, now);
  const std::chrono::duration<double> waited =
      status_.time_waited() - std::exchange(waited_before_, status_.time_waited());
  const auto device_total = time_waited_for_device();
  const std::chrono::duration<double> on_device =
      device_total - std::exchange(waited_for_device_before_, device_total);
  if (phase_ == kData || phase_ == kSaving) {
    seconds_[kCompute] += on_device.count();
    passed -= on_device;
  }
  if (phase_ == kCompute) {
    seconds_[kWaiting] += waited.count();
    passed -= waited;
  }
  seconds_.at(phase_) += passed.count();
  return std::exchange(phase_, phase);
}

}  // namespace ddplaunch
