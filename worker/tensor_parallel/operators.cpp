#include "worker/tensor_parallel/operators.h"

#include <ATen/ATen.h>

#include "worker/autograd/collectives.h"
#include "worker/autograd/recomputation.h"
#include "worker/comm/collectives.h"
#include "worker/compat/tensors.h"

namespace ddplaunch {

at::Tensor parallel_embedding(const ProcessGroup& group, const at::Tensor& weight,
                              Partition::Range own, std::int64_t padding_index,
                              const at::Tensor& indices) {
  const at::Tensor local = indices - own.start;
  // The first and the last rank keep an index that is in no rank's range, so LibTorch refuses it.
  at::Tensor is_elsewhere = group.rank() == 0 ? local >= own.length : local < 0;
  if (group.rank() > 0 && group.rank() < group.size() - 1) is_elsewhere |= local >= own.length;
  const std::int64_t padding = padding_index - own.start;
  const at::Tensor rows = at::embedding(weight, local.masked_fill(is_elsewhere, 0),
                                        padding >= 0 && padding < own.length ? padding : -1);
  return sum_over_tensor_group(group, rows.masked_fill(is_elsewhere.unsqueeze(-1), 0));
}

// For each sample the ranks exchange at most four numbers, however many classes there are.
at::Tensor cross_entropy_of_parts(const ProcessGroup& group, const at::Tensor& logits,
                                  Partition::Range own, std::int64_t classes,
                                  const at::Tensor& targets,
                                  const torch::nn::CrossEntropyLossOptions& options) {
  const SkipDispatchKeys no_autocast(c10::autocast_dispatch_keyset);
  const at::Tensor scores = logits.to(at::promote_types(logits.scalar_type(), at::kFloat));
  const at::Tensor class_weights = options.weight().defined()
                                       ? options.weight().to(scores.dtype())
                                       : at::ones({}, scores.options()).expand({classes});
  const at::Tensor is_ignored = targets == options.ignore_index();
  // This lookup also refuses a target that is no class.
  const at::Tensor weights =
      class_weights.index_select(0, targets.masked_fill(is_ignored, 0)).masked_fill(is_ignored, 0);

  const at::Tensor own_largest = scores.detach().amax(1);
  const at::Tensor largest = Recomputation::communicate_once([&] {
    all_reduce(group, own_largest, Op::kMax);
    return Tensors{own_largest.clone()};
  })[0];
  const at::Tensor local = targets - own.start;
  const at::Tensor is_elsewhere = (local < 0) | (local >= own.length) | is_ignored;
  Tensors terms{(scores - largest.unsqueeze(1)).exp_().sum(1),
                scores.gather(1, local.masked_fill(is_elsewhere, 0).unsqueeze(1))
                    .squeeze(1)
                    .masked_fill(is_elsewhere, 0)};
  const double smoothing = options.label_smoothing();
  if (smoothing > 0) {
    terms.push_back((scores * class_weights.narrow(0, own.start, own.length)).sum(1));
  }
  const Tensors sums = sum_over_tensor_group(group, at::stack(terms)).unbind();

  const at::Tensor log_total = sums[0].log() + largest;
  at::Tensor losses = weights * (log_total - sums[1]);
  if (smoothing > 0) {
    const at::Tensor of_all_classes = log_total * class_weights.sum() - sums[2];
    losses = (1 - smoothing) * losses + smoothing / static_cast<double>(classes) * of_all_classes;
  }
  losses = losses.masked_fill(is_ignored, 0);
  if (std::holds_alternative<torch::enumtype::kNone>(options.reduction())) return losses;
  const bool is_mean = std::holds_alternative<torch::enumtype::kMean>(options.reduction());
  return is_mean ? losses.sum() / weights.sum() : losses.sum();
}

}  // namespace ddplaunch
