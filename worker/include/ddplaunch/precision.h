#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/detail/export.h>
#include <ddplaunch/options.h>
#include <torch/optim/optimizer.h>

#include <limits>
#include <memory>

namespace ddplaunch {
class DataParallel;
namespace detail {
class LossScale;
struct Trackable;
}  // namespace detail

// While it lives, this thread's matrix products and convolutions on one kind of device run in a
// 16-bit dtype. Made by Context::autocast.
class DDPLAUNCH_API Autocast {
 public:
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  friend class Context;
  Autocast(c10::DeviceType device, at::ScalarType dtype);

  c10::DeviceType device_;
  bool was_enabled_;
  at::ScalarType earlier_dtype_;
};

// Like GradScaler: keeps small gradients from vanishing in half precision. Context::loss_scaler
// makes it. Track it, or a resumed run starts again from the initial scale.
class DDPLAUNCH_API LossScaler {
 public:
  LossScaler(LossScaler&& other) noexcept;
  LossScaler& operator=(LossScaler&& other) noexcept;

  // Replaces Context::backward. After a reduction, .grad() holds the same values as it would
  // without a scaler.
  void backward(const torch::Tensor& loss, const BackwardOptions& options = {});
  // Collective, and replaces optimizer.step(). If any rank has a gradient that is not finite, all
  // skip the step, halve the scale and return false. Throws when the scale cannot go any lower.
  bool step(torch::optim::Optimizer& optimizer);
  // The same without a wait for the device, and with clipping. Returns the gradients' norm, as a
  // float on the device. If that is not finite, the step is skipped.
  torch::Tensor clip_and_step(torch::optim::Optimizer& optimizer,
                              double max = std::numeric_limits<double>::infinity());
  double scale() const;  // After clip_and_step, it waits for the device.

 private:
  friend class Context;
  friend struct detail::Trackable;
  LossScaler(DataParallel& parallel, const LossScalerOptions& options);

  DataParallel* parallel_;
  std::shared_ptr<detail::LossScale> state_;
};

}  // namespace ddplaunch
