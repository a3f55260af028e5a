#include <ATen/autocast_mode.h>
#include <ddplaunch/precision.h>

#include <cmath>

#include "worker/capture/recording.h"
#include "worker/comm/collectives.h"
#include "worker/device/device.h"
#include "worker/optim/step.h"
#include "worker/parallel/clip.h"
#include "worker/parallel/data_parallel.h"

namespace ddplaunch {

Autocast::Autocast(c10::DeviceType device, at::ScalarType dtype)
    : device_(device),
      was_enabled_(at::autocast::is_autocast_enabled(device)),
      earlier_dtype_(at::autocast::get_autocast_dtype(device)) {
  if (dtype != at::kBFloat16 && dtype != at::kHalf && dtype != at::kFloat) {
    throw Error("ctx.autocast got {}. Give it torch::kBFloat16, kHalf, or kFloat for no casts.",
                toString(dtype));
  }
  at::autocast::clear_cache();  // The cache does not record the dtype of its casts.
  at::autocast::set_autocast_enabled(device, dtype != at::kFloat);
  if (dtype != at::kFloat) at::autocast::set_autocast_dtype(device, dtype);
}

Autocast::~Autocast() {
  at::autocast::clear_cache();
  at::autocast::set_autocast_enabled(device_, was_enabled_);
  at::autocast::set_autocast_dtype(device_, earlier_dtype_);
}

LossScaler::LossScaler(DataParallel& parallel, const LossScalerOptions& options)
    : parallel_(&parallel), state_(std::make_shared<detail::LossScale>(options)) {
  require_same_as_main(parallel.group(),
                       {fmt::format("initial_scale = {} and growth_steps = {}",
                                    options.initial_scale, options.growth_steps)},
                       "ctx.loss_scaler", "Give every rank the same options.");
}

LossScaler::LossScaler(LossScaler&& other) noexcept
    : parallel_(other.parallel_),
      state_(std::make_shared<detail::LossScale>(std::move(*other.state_))) {}

// The state stays where it is, as Checkpoints may be tracking it.
LossScaler& LossScaler::operator=(LossScaler&& other) noexcept {
  parallel_ = other.parallel_;
  if (state_ != other.state_) *state_ = std::move(*other.state_);
  return *this;
}

double LossScaler::scale() const {
  refuse_in_captured_step("it calls a loss scaler's scale()", "Call that after the function.");
  return state_->read().scale;
}

void LossScaler::backward(const torch::Tensor& loss, const BackwardOptions& options) {
  adopt_thread(parallel_->group().device());
  parallel_->backward(loss, options, state_.get());
}

bool LossScaler::step(torch::optim::Optimizer& optimizer) {
  refuse_in_captured_step("a loss scaler's step waits for the device", "Use its clip_and_step.");
  adopt_thread(parallel_->group().device());
  const bool is_finite = std::isfinite(gradient_norm(
      parallel_->group(), parallel_->registry(), parameters_of(optimizer), "a loss scaler's step"));
  if (is_finite) optimizer.step();
  state_->update(!is_finite);
  return is_finite;
}

torch::Tensor LossScaler::clip_and_step(torch::optim::Optimizer& optimizer, double max) {
  adopt_thread(parallel_->group().device());
  const Recording::Untraced our_own_work;
  at::Tensor norm = gradient_norm_on_device(parallel_->group(), parallel_->registry(),
                                            parameters_of(optimizer), "clip_and_step");
  const at::Tensor has_overflowed = (norm * 0).ne_(0);  // Infinity times 0 is NaN.
  step_scaled(optimizer, {clipping_divisor(norm, max), has_overflowed});
  if (norm.is_cpu()) {
    state_->update(has_overflowed.item<bool>());
  } else {
    state_->update(has_overflowed);
  }
  return norm;
}

}  // namespace ddplaunch
