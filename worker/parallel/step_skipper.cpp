#include "worker/parallel/step_skipper.h"

#include <ddplaunch/failure.h>

#include <cmath>
#include <utility>

#include "common/log.h"
#include "worker/parallel/clip.h"

namespace ddplaunch {
namespace {

constexpr int kMaxDroppedInARow = 100;

bool can_be_repaired(const at::Tensor& buffer) {
  return buffer.is_floating_point() && buffer.layout() == at::kStrided;
}

}  // namespace

void StepSkipper::after_reduction(const std::vector<Replica*>& replicas) {
  if (replicas.empty()) return;
  Tensors parameters;
  for (const Replica* replica : replicas) {
    for (const Parameter& parameter : replica->parameters()) {
      parameters.push_back(parameter.tensor());
    }
  }
  is_skipping_ = is_skipping_ || !std::isfinite(gradient_norm(group_, registry_, parameters,
                                                              "ctx.backward's check for NaN"));
  for (const Replica* replica : replicas) {
    is_skipping_ ? repair_buffers(*replica) : remember_buffers(*replica);
  }
  reductions_dropped_ = is_skipping_ ? reductions_dropped_ + 1 : 0;
  if (!is_skipping_) return;
  for (const at::Tensor& parameter : parameters) parameter.mutable_grad().reset();
  if (reductions_dropped_ < kMaxDroppedInARow) return;
  throw PermanentFailure(fmt::format(
      "the gradients of {} calls of ctx.backward in a row were not finite, so skipping does not "
      "help. Check the data and the loss, or lower the learning rate.",
      std::exchange(reductions_dropped_, 0)));
}

void StepSkipper::on_step(std::int64_t step) {
  if (!std::exchange(is_skipping_, false) || group_.rank() != 0) return;
  log_warning(fmt::format("step {} was skipped, as its gradients were not finite.", step));
}

void StepSkipper::remember_buffers(const Replica& replica) {
  Tensors& good = good_buffers_[&replica];
  good.clear();
  for (const NamedTensor& buffer : replica.buffers()) {
    good.push_back(can_be_repaired(buffer.tensor) ? buffer.tensor.detach().clone() : at::Tensor());
  }
}

void StepSkipper::repair_buffers(const Replica& replica) {
  const Tensors& good = good_buffers_[&replica];
  const std::vector<NamedTensor> buffers = replica.buffers();
  for (std::size_t index = 0; index < std::min(good.size(), buffers.size()); ++index) {
    const at::Tensor buffer = buffers[index].tensor.variable_data();
    if (!good[index].defined() || good[index].sizes() != buffer.sizes()) continue;
    overwrite(buffer, at::where(buffer.isfinite(), buffer, good[index]));
  }
}

}  // namespace ddplaunch
