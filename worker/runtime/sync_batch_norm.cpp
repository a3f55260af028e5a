#include <ATen/ATen.h>
#include <ddplaunch/sync_batch_norm.h>
#include <fmt/ranges.h>

#include <utility>

#include "worker/autograd/graph.h"
#include "worker/autograd/recomputation.h"
#include "worker/comm/collectives.h"
#include "worker/device/device.h"
#include "worker/runtime/runtime.h"

namespace ddplaunch {
namespace {

// On the input's device, and at least as precise as float.
struct BatchStatistics {
  at::Tensor count;  // The number of values in one channel.
  at::Tensor mean;
  at::Tensor variance;  // Biased.
  bool includes_own_input = true;
};

// LibTorch's kernels give the gradients for fixed statistics. This node adds the statistics' part.
class NormalizeBackward final : public CollectiveNode {
 public:
  NormalizeBackward(std::int64_t number, const variable_list& inputs, const ProcessGroup& group,
                    BatchStatistics batch, double epsilon)
      : CollectiveNode(number, torch::autograd::collect_next_edges(inputs)),
        group_(group),
        input_(inputs[0], /*is_output=*/false),
        weight_(inputs[1], /*is_output=*/false),
        batch_(std::move(batch)),
        epsilon_(epsilon) {}

  std::string name() const override { return "SyncBatchNorm"; }
  bool couples_ranks() const override { return true; }
  void run_with_zeros() override { all_reduce(group_, no_sums(), Op::kSum); }

  void release_variables() override {
    input_.reset_data();
    weight_.reset_data();
  }

 protected:
  variable_list apply(variable_list&& gradients) override {
    if (at::GradMode::is_enabled()) {
      throw Error("SyncBatchNorm has no second derivative. Use LayerNorm or GroupNorm there.");
    }
    variable_list results;
    // All the work waits, because an earlier node may still have to unshard the weight's block.
    in_order([&] { results = differentiate(gradients[0]); });
    return results;
  }

 private:
  at::Tensor no_sums() const { return batch_.mean.new_zeros({2, batch_.mean.numel()}); }

  variable_list differentiate(const at::Tensor& of_output) const {
    const at::Tensor input = input_.unpack();
    const at::Tensor weight = weight_.unpack();
    const at::Tensor inverse_deviation = (batch_.variance + epsilon_).rsqrt();
    at::Tensor of_input;
    at::Tensor own_sums;  // The gradients of the weight and the bias.
    if (input.numel() > 0 && of_output.defined()) {
      const auto [first, of_weight, of_bias] = at::native_batch_norm_backward(
          of_output.contiguous(input.suggest_memory_format()), input, weight, batch_.mean,
          batch_.variance, batch_.mean, inverse_deviation, /*train=*/false, epsilon_,
          {true, true, true});
      of_input = first;
      own_sums = at::stack({of_weight, of_bias});
    } else {
      of_input = at::zeros_like(input);
      own_sums = no_sums();
    }

    const at::Tensor sums = exchange_gradient(own_sums.clone(), [&](const at::Tensor& terms) {
      all_reduce(group_, terms, Op::kSum);
      return terms;
    });
    if (!batch_.includes_own_input) return {of_input, own_sums[0], own_sums[1]};

    std::vector<std::int64_t> along_channels(static_cast<std::size_t>(input.dim()), 1);
    along_channels[1] = -1;
    const at::Tensor slope = -weight * inverse_deviation / batch_.count.clamp_min(1);
    const at::Tensor through_statistics = at::addcmul(
        (slope * sums[1]).view(along_channels), input - batch_.mean.view(along_channels),
        (slope * sums[0] * inverse_deviation).view(along_channels));
    return {of_input.add_(through_statistics), own_sums[0], own_sums[1]};
  }

  const ProcessGroup& group_;
  torch::autograd::SavedVariable input_;
  torch::autograd::SavedVariable weight_;
  BatchStatistics batch_;
  double epsilon_;
};

// Collective. The count, the mean and the variance, with the same bits on all ranks.
Tensors statistics_over_ranks(const ProcessGroup& group, const at::Tensor& input, bool is_dummy) {
  const at::NoGradGuard no_grad;
  const std::int64_t channels = input.size(1);
  const auto precise = at::promote_types(input.scalar_type(), at::kFloat);
  const auto in_double = input.options().dtype(at::kDouble);
  at::Tensor own = at::zeros({1 + 2 * channels}, in_double);
  if (input.numel() > 0 && !is_dummy) {
    const auto [mean, variance] = at::batch_norm_update_stats(input.to(precise), {}, {}, 0);
    own = at::cat({at::full({1}, input.numel() / channels, in_double), mean, variance});
  }
  const at::Tensor all = at::empty({group.size(), own.numel()}, in_double);
  start_all_gather(group, "SyncBatchNorm's all_gather", {own}, {all.numel()})({all});

  // The variance within each rank, plus that of the ranks' means. This form avoids cancellation.
  const auto columns = all.split_with_sizes({1, channels, channels}, 1);
  const at::Tensor count = columns[0].sum();
  const at::Tensor parts = columns[0] / count.clamp_min(1);
  const at::Tensor mean = (parts * columns[1]).sum(0);
  const at::Tensor variance = (parts * (columns[2] + (columns[1] - mean).square())).sum(0);
  return {count.to(precise), mean.to(precise), variance.to(precise)};
}

// Local, but its backward is collective. `weight` and `bias` may be undefined.
at::Tensor normalize_over_ranks(const ProcessGroup& group, const at::Tensor& input,
                                const at::Tensor& weight, const at::Tensor& bias,
                                const BatchStatistics& batch, double epsilon) {
  const variable_list inputs{
      input, weight.defined() ? weight.to(batch.mean.dtype()) : at::ones_like(batch.mean),
      bias.defined() ? bias.to(batch.mean.dtype()) : at::zeros_like(batch.mean)};
  at::Tensor output;
  {
    const at::NoGradGuard no_grad;
    output =
        input.numel() == 0
            ? at::empty_like(input)
            : std::get<0>(at::native_batch_norm(input, inputs[1], inputs[2], batch.mean,
                                                batch.variance, /*training=*/false, 0, epsilon));
  }
  const std::int64_t number = CollectiveNode::next_number();
  if (torch::autograd::compute_requires_grad(inputs)) {
    torch::autograd::set_history(
        output, make_node<NormalizeBackward>(number, inputs, group, batch, epsilon));
  }
  return output;
}

}  // namespace

SyncBatchNormImpl::SyncBatchNormImpl(Context& ctx,
                                     const torch::nn::BatchNormOptions& batch_norm_options)
    : BatchNormImplBase(batch_norm_options),
      group_(&detail::runtime_of(ctx).world.use_mesh().data()),
      slices_(&detail::runtime_of(ctx).slices) {}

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
  adopt_thread(group_->device());
  const SkipDispatchKeys no_autocast(c10::autocast_dispatch_keyset);
  const bool is_dummy = !Recomputation::is_rerunning() && slices_->is_dummy();
  const Tensors all = Recomputation::communicate_once(
      [&] { return statistics_over_ranks(*group_, input, is_dummy); });
  const BatchStatistics batch{all[0], all[1], all[2], !is_dummy};
  if (options.track_running_stats()) {
    // All of this runs on the device, without a wait. A step with no sample changes nothing.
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
  return normalize_over_ranks(*group_, input, weight, bias, batch, options.eps());
}

}  // namespace ddplaunch
