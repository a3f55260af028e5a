#include "worker/parallel/finite_check.h"

#include <ddplaunch/failure.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "worker/comm/collectives.h"
#include "worker/comm/tensor_groups.h"
#include "worker/formats/non_finite.h"

namespace ddplaunch {
namespace {

constexpr std::size_t kLossesKept = 256;
constexpr std::int64_t kStepsBetweenThoroughChecks = 100;

// A step changes few rows of a sparse embedding, and reading all of them could take longer than it.
// A shard that the optimizer has checked can have changed only through data(), which is rare.
bool needs_only_thorough_checks(const Parameter& parameter) {
  return parameter.has_sparse_gradient() ||
         (parameter.sharding() != nullptr &&
          parameter.sharding()->finite_at_version == version_of(parameter.tensor()));
}

bool has_real_numbers(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.numel() > 0 && tensor.element_size() > 1 &&
         (tensor.is_floating_point() || tensor.is_complex());
}

// Looks at one of `parts` parts of a host tensor.
bool part_is_finite(const at::Tensor& tensor, int part, int parts) {
  const at::Tensor dense =
      tensor.is_non_overlapping_and_dense() ? tensor : tensor.detach().contiguous();
  const ShardRange range(dense.numel(), part, parts);
  const char* first = static_cast<const char*>(dense.const_data_ptr());
  return count_non_finite({first + range.first * dense.element_size(),
                           static_cast<std::size_t>(range.count * dense.element_size())},
                          dense.scalar_type()) == 0;
}

at::Tensor norms_of(const Tensors& alike) {
  const at::NoGradGuard no_grad;
  return at::stack(kForeachNorm(alike, 2, at::promote_types(alike[0].scalar_type(), at::kFloat)));
}

bool is_finite_now(const at::Tensor& tensor) {
  if (!tensor.is_cpu()) {  // Usually the norm shows it, and saves the copy.
    if (part_is_finite(Download(norms_of({tensor})).values(), 0, 1)) return true;
  }
  return part_is_finite(tensor.detach().cpu(), 0, 1);
}

PermanentFailure not_finite(std::int64_t step, const std::string& parameter, int rank,
                            const std::vector<int>& ranks_with_bad_loss) {
  const std::string cause =
      ranks_with_bad_loss.empty()
          ? "No loss of that step is known to be so. Look for a gradient that is not finite, as "
            "that of sqrt at 0, or lower the learning rate."
          : fmt::format(
                "In that step the loss was not finite on rank {}. Check the batch there, or "
                "lower the learning rate.",
                fmt::join(ranks_with_bad_loss, ", "));
  return PermanentFailure(fmt::format(
      "after step {}, {} holds NaN or infinity on rank {}. {} No checkpoint has these weights. To "
      "skip such steps, replicate with {{.non_finite = NonFinite::kSkip}}.",
      step, parameter, rank, cause));
}

}  // namespace

void FiniteCheck::exempt_infinite_parameters(const Replica& replica) {
  if (replica.options().non_finite == NonFinite::kIgnore) return;
  for (const Parameter& parameter : replica.parameters()) {
    const at::Tensor& tensor = parameter.tensor();
    if (!has_real_numbers(tensor) || !tensor.requires_grad() || is_finite_now(tensor)) continue;
    if (!tensor.detach().cpu().isnan().any().item<bool>()) exempt_.insert(&parameter);
  }
}

void FiniteCheck::on_loss(const at::Tensor& loss) {
  if (losses_.size() == kLossesKept) losses_.pop_front();
  // A loss may lie in large memory, as that of mse_loss does.
  const bool is_small = loss.has_storage() && loss.storage().nbytes() == loss.nbytes();
  losses_.emplace_back(step_ + 1, is_small ? loss.detach() : loss.detach().clone());
}

void FiniteCheck::on_reduction(const Replica& replica) {
  if (replica.options().non_finite != NonFinite::kIgnore) trained_.insert(&replica);
}

void FiniteCheck::on_step(std::int64_t step) {
  step_ = step;
  check(/*is_thorough=*/step % kStepsBetweenThoroughChecks == 0);
}

void FiniteCheck::check(bool is_thorough) {
  std::vector<const Parameter*> on_devices;
  for (const Replica* replica : replicas_) {
    if (replica->options().non_finite == NonFinite::kIgnore) continue;
    const bool was_trained = trained_.erase(replica) > 0;
    for (const Parameter& parameter : replica->parameters()) {
      const at::Tensor& tensor = parameter.tensor();
      const bool is_due = needs_only_thorough_checks(parameter) ? is_thorough : was_trained;
      if (!is_due || !tensor.requires_grad() || !has_real_numbers(tensor) ||
          exempt_.contains(&parameter)) {
        continue;
      }
      // The ranks divide the work on weights that they all have.
      const bool is_shared = replica->options().check_drift && !parameter.layout().is_divided();
      if (!tensor.is_cpu()) {
        on_devices.push_back(&parameter);
      } else if (!part_is_finite(tensor, is_shared ? group_.rank() : 0,
                                 is_shared ? group_.size() : 1)) {
        findings_.push_back({step_, &parameter});
      }
    }
  }
  start_on_devices(on_devices);
}

// A norm may overflow though its values are finite. take_confirmed() finds that out.
void FiniteCheck::start_on_devices(const std::vector<const Parameter*>& parameters) {
  Tensors tensors;
  for (const Parameter* parameter : parameters) tensors.push_back(parameter->tensor());
  for (const Indices& indices : group_by(tensors, dtype_and_device)) {
    pending_.emplace_back(step_, select(parameters, indices),
                          Download(norms_of(select(tensors, indices))));
  }
}

void FiniteCheck::collect(bool wait) {
  for (; !pending_.empty(); pending_.pop_front()) {
    const Pending& pending = pending_.front();
    if (!wait && !pending.norms.has_arrived()) return;
    const at::Tensor& norms = pending.norms.values();
    if (part_is_finite(norms, 0, 1)) continue;
    for (int index = 0; index < std::ssize(pending.parameters); ++index) {
      if (part_is_finite(norms, index, static_cast<int>(norms.numel()))) continue;
      findings_.push_back({pending.step, pending.parameters[static_cast<std::size_t>(index)]});
    }
  }
}

bool FiniteCheck::has_finding() {
  collect(/*wait=*/false);
  return !findings_.empty();
}

// The trainer may have noticed the NaN itself, and restored a checkpoint.
std::optional<FiniteCheck::Finding> FiniteCheck::take_confirmed() {
  collect(/*wait=*/true);
  std::ranges::stable_sort(findings_, {}, &Finding::step);
  for (const Finding& finding : std::exchange(findings_, {})) {
    if (!is_finite_now(finding.parameter->tensor())) return finding;
  }
  return std::nullopt;
}

bool FiniteCheck::had_bad_loss(std::int64_t step) const {
  return std::ranges::any_of(
      losses_, [&](const auto& loss) { return loss.first == step && !is_finite_now(loss.second); });
}

void FiniteCheck::require_finite() {
  const std::optional<Finding> own = take_confirmed();
  using Report = std::optional<std::tuple<std::int64_t, int, std::string>>;
  Report first;
  for (const Report& report : all_gather_object(
           group_,
           own ? Report({own->step, group_.rank(), own->parameter->full_name()}) : Report())) {
    if (report && (!first || report < first)) first = report;
  }
  if (!first) return;
  const auto& [step, rank, parameter] = *first;
  std::vector<int> with_bad_loss;
  for (const int bad : all_gather_object(group_, had_bad_loss(step) ? group_.rank() : -1)) {
    if (bad >= 0) with_bad_loss.push_back(bad);
  }
  throw not_finite(step, parameter, rank, with_bad_loss);
}

void FiniteCheck::require_finite_on_this_rank() {
  check_all();
  const std::optional<Finding> own = take_confirmed();
  if (!own) return;
  throw not_finite(own->step, own->parameter->full_name(), group_.rank(),
                   had_bad_loss(own->step) ? std::vector{group_.rank()} : std::vector<int>());
}

void FiniteCheck::forget(const Replica& replica) {
  collect(/*wait=*/true);
  trained_.erase(&replica);
  for (const Parameter& parameter : replica.parameters()) {
    exempt_.erase(&parameter);
    std::erase_if(findings_, [&](const Finding& found) { return found.parameter == &parameter; });
  }
}

}  // namespace ddplaunch
