#include <ddplaunch/sync_batch_norm.h>
#include <fmt/ranges.h>

#include "worker/device/device.h"
#include "worker/parallel/batch_norm.h"
#include "worker/runtime/services.h"

namespace ddplaunch {

SyncBatchNormImpl::SyncBatchNormImpl(Context& ctx,
                                     const torch::nn::BatchNormOptions& batch_norm_options)
    : BatchNormImplBase(batch_norm_options), services_(&detail::services_of(ctx)) {}

void SyncBatchNormImpl::_check_input_dim(const torch::Tensor& input) {
  if (input.dim() >= 2 && input.size(1) == options.num_features()) return;
  throw Error("SyncBatchNorm got an input of shape {}. Give it [samples, {}, ...].",
              input.sizes().vec(), options.num_features());
}

void SyncBatchNormImpl::pretty_print(std::ostream& stream) const {
  stream << "ddplaunch::SyncBatchNorm(" << options.num_features() << ")";
}

torch::Tensor SyncBatchNormImpl::forward(const torch::Tensor& input) {
  if (!is_training() && options.track_running_stats()) return BatchNormImplBase::forward(input);
  _check_input_dim(input);
  adopt_thread(services_->group.device());
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const BatchStatistics batch = statistics_over_ranks(services_->group, input);
  if (options.track_running_stats()) {
    // All on the device, which is never waited for. A step with no sample at all changes nothing.
    const at::Tensor has_samples = batch.count.gt(0).to(at::kLong);
    num_batches_tracked += has_samples;
    const at::Tensor counted = has_samples.to(batch.mean.dtype());
    const auto momentum = options.momentum();
    const at::Tensor part =
        momentum ? counted * *momentum : counted / num_batches_tracked.clamp_min(1);
    const at::Tensor unbiased = batch.variance * batch.count / (batch.count - 1).clamp_min(1);
    running_mean.add_((batch.mean - running_mean) * part);
    running_var.add_((unbiased - running_var) * part);
  }
  return normalize_over_ranks(services_->group, input, weight, bias, batch, options.eps());
}

}  // namespace ddplaunch
