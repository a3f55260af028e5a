#include "worker/parallel/batch_norm.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <utility>

#include "worker/comm/collectives.h"
#include "worker/comm/pieces.h"
#include "worker/graph/turns.h"
#include "worker/libtorch_compat.h"

namespace ddplaunch {
namespace {

using torch::autograd::variable_list;

// LibTorch's kernels give the gradients for fixed statistics. This adds what flows through those.
class NormalizeBackward final : public Turn {
 public:
  NormalizeBackward(std::int64_t number, const variable_list& inputs, const Group& group,
                    BatchStatistics batch, double epsilon)
      : Turn(number, torch::autograd::collect_next_edges(inputs)),
        group_(group),
        input_(inputs[0], /*is_output=*/false),
        weight_(inputs[1], /*is_output=*/false),
        batch_(std::move(batch)),
        epsilon_(epsilon) {}

  std::string name() const override { return "SyncBatchNorm"; }
  bool couples_ranks() const override { return true; }
  void sit_out() override { all_reduce(group_, no_sums(), Op::kSum); }

  void release_variables() override {
    input_.reset_data();
    weight_.reset_data();
  }

 protected:
  variable_list apply(variable_list&& gradients) override {
    if (at::GradMode::is_enabled()) {
      throw Error("SyncBatchNorm has no second derivative. Use LayerNorm or GroupNorm there.");
    }
    if (turns() == nullptr) return differentiate(gradients[0]);
    variable_list results;
    // All of it, as an earlier turn may have yet to open the block that holds the weight.
    turns()->take(*this, [&] { results = differentiate(gradients[0]); });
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

    const at::Tensor sums = own_sums.clone();
    all_reduce(group_, sums, Op::kSum);

    std::vector<std::int64_t> along_channels(static_cast<std::size_t>(input.dim()), 1);
    along_channels[1] = -1;
    const at::Tensor slope = -weight * inverse_deviation / batch_.count.clamp_min(1);
    const at::Tensor through_statistics = at::addcmul(
        (slope * sums[1]).view(along_channels), input - batch_.mean.view(along_channels),
        (slope * sums[0] * inverse_deviation).view(along_channels));
    return {of_input.add_(through_statistics), own_sums[0], own_sums[1]};
  }

  const Group& group_;
  torch::autograd::SavedVariable input_;
  torch::autograd::SavedVariable weight_;
  BatchStatistics batch_;
  double epsilon_;
};

}  // namespace

BatchStatistics statistics_over_ranks(const Group& group, const at::Tensor& input) {
  const at::NoGradGuard no_grad;
  const std::int64_t channels = input.size(1);
  const auto precise = at::promote_types(input.scalar_type(), at::kFloat);
  const auto in_double = input.options().dtype(at::kDouble);
  at::Tensor own = at::zeros({1 + 2 * channels}, in_double);
  if (input.numel() > 0) {
    const auto [mean, variance] = at::batch_norm_update_stats(input.to(precise), {}, {}, 0);
    own = at::cat({at::full({1}, input.numel() / channels, in_double), mean, variance});
  }
  const at::Tensor all = at::empty({group.size(), own.numel()}, in_double);
  start_all_gather(group, "SyncBatchNorm's all_gather", {own}, {all.numel()})({all});

  // Each rank's spread about its own mean, and then that of the means, so that nothing cancels.
  const auto columns = all.split_with_sizes({1, channels, channels}, 1);
  const at::Tensor count = columns[0].sum();
  const at::Tensor parts = columns[0] / count.clamp_min(1);
  const at::Tensor mean = (parts * columns[1]).sum(0);
  const at::Tensor variance = (parts * (columns[2] + (columns[1] - mean).square())).sum(0);
  return {count.to(precise), mean.to(precise), variance.to(precise)};
}

at::Tensor normalize_over_ranks(const Group& group, const at::Tensor& input,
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
  const std::int64_t number = Turn::draw_number();
  if (torch::autograd::compute_requires_grad(inputs)) {
    torch::autograd::set_history(
        output, make_node<NormalizeBackward>(number, inputs, group, batch, epsilon));
  }
  return output;
}

}  // namespace ddplaunch
