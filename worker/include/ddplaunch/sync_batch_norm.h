#pragma once

#include <ddplaunch/context.h>
#include <ddplaunch/detail/export.h>
#include <torch/nn/modules/batchnorm.h>

namespace ddplaunch {

class CurrentSlices;
class ProcessGroup;

// BatchNorm over all ranks' samples, for inputs of [samples, channels, ...]. It has BatchNorm's
// options, members and names. Whenever it takes a batch's statistics, as in training, its forward
// is collective, and so is every ctx.backward that passes through it.
class DDPLAUNCH_API SyncBatchNormImpl : public torch::nn::BatchNormImplBase<1, SyncBatchNormImpl> {
 public:
  SyncBatchNormImpl(Context& ctx, const torch::nn::BatchNormOptions& batch_norm_options);

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): no forward is virtual.
  torch::Tensor forward(const torch::Tensor& input);
  void pretty_print(std::ostream& stream) const override;

 protected:
  void _check_input_dim(const torch::Tensor& input) override;

 private:
  const ProcessGroup* group_;
  const CurrentSlices* slices_;
};
TORCH_MODULE(SyncBatchNorm);

}  // namespace ddplaunch
