#include "worker/parallel/clip.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <unordered_set>

#include "worker/capture/recording.h"
#include "worker/comm/collectives.h"
#include "worker/comm/tensor_groups.h"
#include "worker/device/device.h"

namespace ddplaunch {
namespace {

// As in torch::nn::utils::clip_grad_norm_, whose results ours should match.
constexpr double kNormEpsilon = 1e-6;

struct Gradients {
  Tensors full;
  Tensors shards;  // Or partitions. Only one of the ranks that hold each lists it.
};

Gradients distinct_gradients(ParameterRegistry& registry, const Tensors& parameters) {
  Gradients gradients;
  std::unordered_set<TensorId> seen;  // parameters() lists a tied weight twice.
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& gradient = parameter.grad();
    if (!gradient.defined() || !seen.insert(id_of(parameter)).second) continue;
    registry.unreduced.require_reduced(parameter);
    // With ZeRO, a gradient that the trainer has assigned is no shard.
    const Layout layout = guard_of(gradient) != nullptr ? registry.layout_of_state(parameter)
                                                        : registry.layout_of(parameter);
    if (!layout.is_divided()) {
      gradients.full.push_back(gradient);
    } else if (layout.is_first_copy()) {
      gradients.shards.push_back(gradient);
    }
  }
  return gradients;
}

// The norm of each gradient, on the first one's device.
at::Tensor norm_of_each(Tensors gradients) {
  for (at::Tensor& gradient : gradients) {
    if (gradient.is_sparse()) gradient = gradient.coalesce().values();
  }
  Tensors norms;
  for (const Indices& indices : group_by(gradients, dtype_and_device)) {
    const Tensors tensors = select(gradients, indices);
    const at::ScalarType precise = at::promote_types(tensors[0].scalar_type(), at::kFloat);
    norms.push_back(at::stack(kForeachNorm(tensors, 2, precise)).to(gradients[0].device()));
  }
  return norms.size() == 1 ? norms[0] : at::cat(norms);
}

double joint_norm(const Tensors& gradients) {
  if (gradients.empty()) return 0;
  const at::Tensor all = norm_of_each(gradients);
  synchronize_stream(all.device());
  return all.cpu().to(at::kDouble).norm().item<double>();
}

// Calls multiply(gradients) for each dtype and device.
template <class Multiply>
void multiply_gradients(const Tensors& parameters, Multiply multiply) {
  Tensors gradients;
  std::unordered_set<TensorId> seen;
  for (const at::Tensor& parameter : parameters) {
    if (parameter.grad().defined() && seen.insert(id_of(parameter)).second) {
      gradients.push_back(parameter.grad());
    }
  }
  const at::NoGradGuard no_grad;
  const BypassShardGuards all_are_scaled_alike;
  for (const Indices& indices : group_by(gradients, dtype_and_device)) {
    multiply(select(gradients, indices));
  }
}

// Every rank has the full gradients, so each reads only about its share of them.
Tensors own_share_of(const Tensors& full_gradients, const ProcessGroup& group) {
  std::vector<std::int64_t> values(static_cast<std::size_t>(group.size()));
  Tensors own;
  for (const at::Tensor& gradient : full_gradients) {
    const auto least = std::ranges::min_element(values);
    *least += gradient.numel();
    if (least - values.begin() == group.rank()) own.push_back(gradient);
  }
  return own;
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
  const double norm = gradient_norm(group, registry, parameters, "ctx.clip_grad_norm");
  const double scale = max / (norm + kNormEpsilon);
  if (scale < 1 || std::isnan(norm)) scale_gradients(parameters, scale);
  return norm;
}

at::Tensor gradient_norm_on_device(const ProcessGroup& group, ParameterRegistry& registry,
                                   const Tensors& parameters, const char* caller) {
  Gradients gradients = distinct_gradients(registry, parameters);
  Tensors own = std::move(gradients.shards);
  std::ranges::move(own_share_of(gradients.full, group), std::back_inserter(own));
  const at::NoGradGuard no_grad;
  const BypassShardGuards shards_are_summed;
  const auto as_float = at::device(group.device()).dtype(at::kFloat);
  at::Tensor norm = own.empty() ? at::zeros({}, as_float) : norm_of_each(own).norm().to(as_float);
  if (group.size() > 1) {
    norm = start_all_reduce(group, caller, {norm.square_().view(1)},
                            /*in_bfloat16=*/false)()[0]
               .squeeze()
               .sqrt_();
  }
  if (Recording* recording = Recording::current()) recording->trace().add_own(norm);
  return norm;
}

at::Tensor clipping_divisor(const at::Tensor& norm, double max) {
  if (std::isnan(max) || max <= 0) {
    throw Error("the limit of the gradients' norm is {}. Give a number above 0.", max);
  }
  if (Recording* recording = Recording::current()) {
    recording->trace().add(fmt::format("a clipping to {}", max));
  }
  if (std::isinf(max)) return {};
  const at::Tensor divisor = at::rsub(norm, kNormEpsilon / max, -1 / max).clamp_min_(1);
  return divisor.is_cpu() && divisor.item<float>() == 1 ? at::Tensor() : divisor;
}

at::Tensor clip_grad_norm_on_device(const ProcessGroup& group, ParameterRegistry& registry,
                                    const Tensors& parameters, double max) {
  at::Tensor norm =
      gradient_norm_on_device(group, registry, parameters, "ctx.clip_grad_norm_on_device");
  const at::Tensor divisor = clipping_divisor(norm, max);
  if (divisor.defined()) scale_gradients(parameters, divisor.reciprocal());
  return norm;
}

void scale_gradients(const Tensors& parameters, double factor) {
  if (factor == 1) return;
  multiply_gradients(parameters, [&](const Tensors& alike) { kForeachMul(alike, factor); });
}

// The kernel for many tensors needs the factor in their dtype, and 16 bits are too few for it.
void scale_gradients(const Tensors& parameters, const at::Tensor& factor) {
  multiply_gradients(parameters, [&](const Tensors& alike) {
    const at::ScalarType precise = at::promote_types(alike[0].scalar_type(), at::kFloat);
    kForeachMul(alike, factor.to(alike[0].device(), precise));
  });
}

}  // namespace ddplaunch
