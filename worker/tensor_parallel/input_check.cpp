#include "worker/tensor_parallel/input_check.h"

#include <ATen/ATen.h>

#include "worker/autograd/recomputation.h"
#include "worker/capture/recording.h"
#include "worker/comm/collectives.h"
#include "worker/device/graph.h"
#include "worker/device/transfers.h"

namespace ddplaunch {
namespace {

constexpr std::int64_t kComparedValues = 4096;

// The shape, and then some values from all over the tensor.
at::Tensor sample_of(const at::Tensor& tensor) {
  // An odd step, as layers' widths are mostly even and one column would be a poor sample.
  const std::int64_t step = (tensor.numel() / kComparedValues) | 1;
  const at::Tensor values = tensor.detach().reshape({tensor.numel()}).slice(0, 0, {}, step);
  const at::Tensor on_host = real_values(Download(values.contiguous()).values());
  return at::cat({at::tensor(tensor.sizes(), at::kDouble),
                  on_host.flatten().to(at::kDouble).nan_to_num(0, 0, 0)});
}

// Two GPUs may choose different kernels for one operator.
double tolerance_for(const at::Tensor& tensor) {
  if (!tensor.is_floating_point() && !tensor.is_complex()) return 0;
  return tensor.is_cuda() ? 1e-2 : 1e-5;
}

}  // namespace

void InputCheck::run(const ProcessGroup& group, const at::Tensor& tensor, std::string_view what) {
  if (Recomputation::is_rerunning() || is_capturing()) return;
  ++calls_;
  if (calls_ != 1 && calls_ != 10 && calls_ % 100 != 0) return;
  const Recomputation::Pause not_the_functions_work;
  const Recording::Untraced nor_the_steps;
  const Tensors samples = all_gather(group, sample_of(tensor));
  const double allowed =
      tolerance_for(tensor) * samples[0].slice(0, tensor.dim()).norm().item<double>();
  for (int rank = 1; rank < group.size(); ++rank) {
    const at::Tensor& sample = samples[static_cast<std::size_t>(rank)];
    if (sample.sizes() == samples[0].sizes() &&
        (sample - samples[0]).norm().item<double>() <= allowed) {
      continue;
    }
    throw Error(
        "{} differs between ranks {} and {}, which must work on the same samples as they are in "
        "one tensor group. Take the batch from ctx.loader or ctx.scatter. Draw the same random "
        "numbers on these ranks, except within ctx.fork_rng(). Pass a part of a layer's output "
        "only to RowParallelLinear, parallel_cross_entropy or gather_features.",
        what, group.world_rank(0), group.world_rank(rank));
  }
}

}  // namespace ddplaunch
