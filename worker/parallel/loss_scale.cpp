#include "worker/parallel/loss_scale.h"

#include <ddplaunch/failure.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "worker/capture/recording.h"

namespace ddplaunch::detail {
namespace {

constexpr double kMinScale = 1.0 / 1024;
constexpr double kMaxScale = 0x1p100;  // Well within the range of a float.

std::int64_t latest_revision = 0;

void require_high_enough(double scale) {
  if (scale >= kMinScale) return;
  throw PermanentFailure(fmt::format(
      "the gradients are not finite even with the loss scaled by {:g}, so no step would ever be "
      "taken. The loss is NaN, or forward overflows: lower the learning rate, or use bfloat16.",
      2 * scale));
}

}  // namespace

LossScale::LossScale(const LossScalerOptions& options)
    : growth_steps_(options.growth_steps), on_host_{.scale = options.initial_scale} {
  const double scale = options.initial_scale;
  if (!std::isnan(scale) && scale >= kMinScale && scale <= kMaxScale && growth_steps_ >= 1) return;
  throw Error(
      "ctx.loss_scaler got initial_scale = {} and growth_steps = {}. Give a scale from 2^-10 to "
      "2^100, and at least 1 step.",
      scale, growth_steps_);
}

LossScale::Values LossScale::read() const {
  if (!scale_on_device_.defined()) return on_host_;
  return {read_number(scale_on_device_), std::llround(read_number(steps_on_device_))};
}

// In place, as a captured graph has the addresses.
void LossScale::write(const Values& values) {
  on_host_ = values;
  revision_ = ++latest_revision;
  earlier_scale_.reset();
  if (!scale_on_device_.defined()) return;
  scale_on_device_.fill_(values.scale);
  steps_on_device_.fill_(values.steps_at_scale);
}

void LossScale::update(bool has_overflowed) {
  const auto [scale, steps] = read();
  if (has_overflowed) {
    require_high_enough(scale / 2);
    write({.scale = scale / 2});
  } else {
    write(steps + 1 < growth_steps_ ? Values{scale, steps + 1}
                                    : Values{.scale = std::min(2 * scale, kMaxScale)});
  }
}

void LossScale::update(const at::Tensor& has_overflowed) {
  if (!scale_on_device_.defined()) {
    scale_on_device_ = at::empty({}, has_overflowed.options());
    steps_on_device_ = at::empty({}, has_overflowed.options().dtype(at::kInt));
    write(on_host_);
  }
  update_loss_scale(scale_on_device_, steps_on_device_, has_overflowed,
                    std::min<std::int64_t>(growth_steps_, std::numeric_limits<int>::max()));
  scale_on_device_.clamp_max_(kMaxScale);
  revision_ = ++latest_revision;
  if (Recording* recording = Recording::current()) {
    recording->state["the loss scale"].push_back(scale_on_device_);
    recording->state["the loss scaler's count"].push_back(steps_on_device_);
    recording->add_guard("the trainer has kept replacing its loss scaler",
                         [self = weak_from_this(), scale = scale_on_device_] {
                           const auto alive = self.lock();
                           return alive && alive->scale_on_device_.is_same(scale);
                         });
  }
  Recording::after_each_step([this] { watch_scale(); });
}

void LossScale::watch_scale() {
  if (earlier_scale_ && !earlier_scale_->has_arrived()) return;
  if (earlier_scale_) require_high_enough(earlier_scale_->values().item<double>());
  earlier_scale_.emplace(scale_on_device_);
}

}  // namespace ddplaunch::detail
