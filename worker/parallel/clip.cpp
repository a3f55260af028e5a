#include "worker/parallel/clip.h"

#include <cmath>
#include <unordered_set>

#include "worker/comm/collectives.h"
#include "worker/comm/tensor_groups.h"
#include "worker/device/device.h"

namespace ddplaunch {
namespace {

// As in torch::nn::utils::clip_grad_norm_, whose results ours should match.
constexpr double kNormEpsilon = 1e-6;

struct Gradients {
  Tensors full;
  Tensors shards;
};

Gradients distinct_gradients(ParameterRegistry& registry, const Tensors& parameters) {
  Gradients gradients;
  std::unordered_set<TensorId> seen;  // parameters() lists a tied weight twice.
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& gradient = parameter.grad();
    if (!gradient.defined() || !seen.insert(id_of(parameter)).second) continue;
    registry.unreduced.require_reduced(parameter);
    const bool is_shard =
        guard_of(gradient) != nullptr || registry.fsdp_sharding_of(parameter) != nullptr;
    (is_shard ? gradients.shards : gradients.full).push_back(gradient);
  }
  return gradients;
}

double joint_norm(Tensors gradients) {
  if (gradients.empty()) return 0;
  for (at::Tensor& gradient : gradients) {
    if (gradient.is_sparse()) gradient = gradient.coalesce().values();
  }
  Tensors norms;
  for (const Indices& indices : group_by(gradients, dtype_and_device)) {
    const Tensors tensors = select(gradients, indices);
    const at::ScalarType precise = at::promote_types(tensors[0].scalar_type(), at::kFloat);
    norms.push_back(at::stack(kForeachNorm(tensors, 2, precise)).to(gradients[0].device()));
  }
  const at::Tensor all = norms.size() == 1 ? norms[0] : at::cat(norms);
  synchronize_stream(all.device());
  return all.cpu().to(at::kDouble).norm().item<double>();
}

double norm_over_ranks(const ProcessGroup& group, const Gradients& gradients, const char* caller) {
  const at::NoGradGuard no_grad;
  const BypassShardGuards shards_are_summed;
  // Full gradients are equal, but different processors round their norm differently. Use rank 0's.
  std::vector<double> parts{group.rank() == 0 ? joint_norm(gradients.full) : 0,
                            std::pow(joint_norm(gradients.shards), 2)};
  // Otherwise a rank that has read no norm would count its GPU's work as a wait for rank 0.
  if (group.rank() != 0 && gradients.shards.empty()) synchronize_stream(group.device());
  all_reduce(group, parts, Op::kSum, caller);
  return std::hypot(parts[0], std::sqrt(parts[1]));
}

}  // namespace

double gradient_norm(const ProcessGroup& group, ParameterRegistry& registry,
                     const Tensors& parameters, const char* caller) {
  return norm_over_ranks(group, distinct_gradients(registry, parameters), caller);
}

double clip_grad_norm(const ProcessGroup& group, ParameterRegistry& registry,
                      const Tensors& parameters, double max) {
  if (std::isnan(max) || max < 0) {
    throw Error("clip_grad_norm's limit is {}, but a norm is never below 0.", max);
  }
  Gradients gradients = distinct_gradients(registry, parameters);
  const double norm = norm_over_ranks(group, gradients, "ctx.clip_grad_norm");
  const double scale = max / (norm + kNormEpsilon);
  const bool must_scale = scale < 1 || std::isnan(norm);
  if (!must_scale) return norm;

  const at::NoGradGuard no_grad;
  const BypassShardGuards all_are_scaled_alike;
  gradients.full.insert(gradients.full.end(), gradients.shards.begin(), gradients.shards.end());
  for (const Indices& indices : group_by(gradients.full, dtype_and_device)) {
    kForeachMul(select(gradients.full, indices), scale);
  }
  return norm;
}

}  // namespace ddplaunch
