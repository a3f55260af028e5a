#include "worker/metrics/time_sheet.h"

#include <utility>

#include "worker/device/waits.h"

namespace ddplaunch {

void TimeSheet::end_set_up() {
  if (heading_ == kSetUp) turn_to(kCompute);
}

TimeSheet::Seconds TimeSheet::read() {
  turn_to(heading_);
  return seconds_;
}

TimeSheet::Heading TimeSheet::turn_to(Heading heading) {
  const auto now = std::chrono::steady_clock::now();
  std::chrono::duration<double> passed = now - std::exchange(since_, now);
  const std::chrono::duration<double> waited =
      lockstep_.time_waited() - std::exchange(waited_before_, lockstep_.time_waited());
  const auto device_total = time_waited_for_device();
  const std::chrono::duration<double> on_device =
      device_total - std::exchange(waited_for_device_before_, device_total);
  if (heading_ == kData || heading_ == kSaving) {
    seconds_[kCompute] += on_device.count();
    passed -= on_device;
  }
  if (heading_ == kCompute) {
    seconds_[kWaiting] += waited.count();
    passed -= waited;
  }
  seconds_.at(heading_) += passed.count();
  return std::exchange(heading_, heading);
}

}  // namespace ddplaunch
