#include <ATen/autocast_mode.h>
#include <ddplaunch/failure.h>
#include <ddplaunch/precision.h>

#include <cmath>

#include "worker/comm/collectives.h"
#include "worker/device/device.h"
#include "worker/parallel/clip.h"
#include "worker/parallel/data_parallel.h"

namespace ddplaunch {
namespace {

constexpr double kMinScale = 1.0 / 1024;
constexpr double kMaxScale = 0x1p100;  // Well within the range of a float.

}  // namespace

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
    : parallel_(&parallel),
      growth_steps_(options.growth_steps),
      state_{.scale = options.initial_scale} {
  if (std::isnan(scale()) || scale() < kMinScale || scale() > kMaxScale || growth_steps_ < 1) {
    throw Error(
        "ctx.loss_scaler got initial_scale = {} and growth_steps = {}. Give a scale from 2^-10 to "
        "2^100, and at least 1 step.",
        scale(), growth_steps_);
  }
  require_same_as_main(
      parallel.group(),
      {fmt::format("initial_scale = {} and growth_steps = {}", scale(), growth_steps_)},
      "ctx.loss_scaler", "Give every rank the same options.");
}

void LossScaler::backward(const torch::Tensor& loss, const BackwardOptions& options) {
  adopt_thread(parallel_->group().device());
  parallel_->backward(loss, options, scale());
}

bool LossScaler::step(torch::optim::Optimizer& optimizer) {
  adopt_thread(parallel_->group().device());
  std::vector<at::Tensor> parameters;
  for (const auto& group : optimizer.param_groups()) {
    parameters.insert(parameters.end(), group.params().begin(), group.params().end());
  }
  if (std::isfinite(gradient_norm(parallel_->group(), parallel_->registry(), parameters,
                                  "a loss scaler's step"))) {
    optimizer.step();
    if (++state_.steps_at_scale >= growth_steps_) {
      state_ = {.scale = std::min(2 * scale(), kMaxScale)};
    }
    return true;
  }
  if (scale() / 2 < kMinScale) {
    throw PermanentFailure(fmt::format(
        "the gradients are not finite even with the loss scaled by {:g}, so no step would ever be "
        "taken. The loss is NaN, or forward overflows: lower the learning rate, or use bfloat16.",
        scale()));
  }
  state_ = {.scale = scale() / 2};
  return false;
}

}  // namespace ddplaunch
