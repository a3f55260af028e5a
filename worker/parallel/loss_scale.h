#pragma once

#include <ddplaunch/precision.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "worker/device/transfers.h"

namespace ddplaunch::detail {

// A loss scaler's state. It starts on the host, and moves to the device with the first verdict that
// is known only there.
class LossScale : public std::enable_shared_from_this<LossScale> {
 public:
  struct Values {
    double scale;
    std::int64_t steps_at_scale = 0;
  };

  // Throws Error for options that are out of range.
  explicit LossScale(const LossScalerOptions& options);

  // It waits if the state is on the device.
  Values read() const;
  void write(const Values& values);
  // Undefined while the state is on the host.
  const at::Tensor& on_device() const { return scale_on_device_; }
  // Differs after each update, and between scalers. It is never 0.
  std::int64_t revision() const { return revision_; }

  // Both throw PermanentFailure when the scale cannot go any lower. The second does so a few steps
  // late. Its argument is a float on the device, which is 1 or 0.
  void update(bool has_overflowed);
  void update(const at::Tensor& has_overflowed);

 private:
  void watch_scale();

  std::int64_t growth_steps_;
  Values on_host_;
  at::Tensor scale_on_device_;
  at::Tensor steps_on_device_;
  std::optional<Download> earlier_scale_;
  std::int64_t revision_ = 0;
};

}  // namespace ddplaunch::detail
