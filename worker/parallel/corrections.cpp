#include "worker/parallel/corrections.h"

#include <ATen/ATen.h>

#include <utility>

#include "worker/device/transfers.h"

namespace ddplaunch {

Corrections::Corrections(const ProcessGroup& group, const std::vector<Replica*>& replicas,
                         const BackwardState& state, const BackwardPlan& plan,
                         at::Tensor loss_scale, const std::vector<double>& signals)
    : loss_scale_(std::move(loss_scale)), weights_(replicas.size()) {
  std::vector<double> numbers;
  for (std::size_t number = 0; state.sync && number < replicas.size(); ++number) {
    if (!plan.replicas[number].has_nominal_weight) continue;
    weights_[number] = {std::ssize(numbers), plan.replicas[number].total_weight};
    const AccumulatedWeight own = with_this_call(state, state.replicas[number].accumulated);
    numbers.insert(numbers.end(), {own.sum, own.sum_of_extra_terms});
  }
  first_signal_ = std::ssize(numbers);
  numbers.insert(numbers.end(), signals.begin(), signals.end());
  if (numbers.empty()) return;
  sums_ = upload(numbers, group.device());
  for (std::size_t number = 0; number < replicas.size(); ++number) {
    const at::Tensor& beyond_nominal = replicas[number]->weight_beyond_nominal;
    if (weights_[number].place < 0 || !beyond_nominal.defined()) continue;
    sums_.narrow(0, weights_[number].place, 2).add_(beyond_nominal);
  }
  if (group.size() == 1) return;
  pending_ = start_all_reduce(group, "backward's sum of weights", {sums_}, /*in_bfloat16=*/false);
}

const at::Tensor& Corrections::sums() {
  if (pending_) sums_ = std::exchange(pending_, nullptr)()[0];
  return sums_;
}

at::Tensor Corrections::factor_for(std::size_t replica) {
  const auto [place, nominal] = replica < weights_.size() ? weights_[replica] : Weight();
  if (place < 0) return loss_scale_.defined() ? loss_scale_.reciprocal() : at::Tensor();
  // As in the plan, an extra term that comes alone is the mean over its own samples.
  const at::Tensor divisor = at::where(sums()[place] > 0, sums()[place], sums()[place + 1]);
  if (loss_scale_.defined()) divisor.mul_(loss_scale_);
  return divisor.reciprocal_().mul_(nominal).nan_to_num_(NAN, /*posinf=*/0);
}

at::Tensor Corrections::sums_of_signals() { return sums().slice(0, first_signal_); }

}  // namespace ddplaunch
