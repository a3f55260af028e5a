#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <ddplaunch/averaged_weights.h>

#include <cmath>
#include <utility>

#include "common/error.h"
#include "worker/capture/recording.h"
#include "worker/model/parameter_registry.h"

namespace ddplaunch {
namespace {

detail::Averages& not_applied(const std::shared_ptr<detail::Averages>& averages, const char* call) {
  if (!averages) throw Error("this AveragedWeights has been moved from. Use the new one.");
  if (!averages->is_applied) return *averages;
  throw Error("AveragedWeights::{} was called while the average is applied. End that scope first.",
              call);
}

}  // namespace

// With 16 bits, a step of a thousandth of the difference would be rounded away.
AveragedWeights::AveragedWeights(detail::ModuleRef module)
    : averages_(std::make_shared<detail::Averages>()) {
  for (const NamedTensor& named : tensors_of(module)) {
    const at::Tensor& weight = named.tensor;
    if (!named.is_parameter || !(weight.is_floating_point() || weight.is_complex())) continue;
    if (!ParameterRegistry::active().place_of(weight)) {
      throw Error("parameter '{}' is in no replica. Make AveragedWeights after ctx.replicate.",
                  named.name());
    }
    const auto precise = at::promote_types(weight.scalar_type(), at::kFloat);
    averages_->all.push_back(
        {named.name(), weight, weight.detach().to(precise, false, /*copy=*/true)});
  }
}

void AveragedWeights::update(double decay) {
  if (std::isnan(decay) || decay < 0 || decay > 1) {
    throw Error("AveragedWeights::update got the decay {}. Give a number from 0 to 1.", decay);
  }
  for (const auto& one : not_applied(averages_, "update").all) {
    one.average.lerp_(one.parameter.detach().to(one.average.dtype()), 1 - decay);
  }
}

AveragedWeights::Applied AveragedWeights::apply() {
  refuse_in_captured_step("it applies averaged weights", "Apply them around the call.");
  not_applied(averages_, "apply");
  return Applied(averages_);
}

AveragedWeights::Applied::Applied(std::shared_ptr<detail::Averages> averages)
    : averages_(std::move(averages)) {
  for (auto& one : averages_->all) one.trained = one.parameter.detach().clone();
  for (auto& one : averages_->all) one.parameter.detach().copy_(one.average);
  averages_->is_applied = true;
  at::autocast::clear_cache();
}

AveragedWeights::Applied::~Applied() {
  for (auto& one : averages_->all) one.parameter.detach().copy_(std::exchange(one.trained, {}));
  averages_->is_applied = false;
  at::autocast::clear_cache();
}

}  // namespace ddplaunch
