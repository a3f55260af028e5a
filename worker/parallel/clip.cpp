#include "worker/parallel/clip.h"

#include <ATen/ATen.h>

#include <cmath>
#include <unordered_set>

#include "worker/comm/collectives.h"
#include "worker/device/waits.h"
#include "worker/parallel/unreduced.h"
#include "worker/sharding/division.h"

namespace ddplaunch {
namespace {

// As in torch::nn::utils::clip_grad_norm_, whose results ours should match.
constexpr double kNormEpsilon = 1e-6;

struct Gradients {
  std::vector<at::Tensor> wholes;
  std::vector<at::Tensor> pieces;
};

Gradients distinct_gradients(const std::vector<at::Tensor>& parameters) {
  Gradients gradients;
  std::unordered_set<const c10::TensorImpl*> seen;  // parameters() lists a tied weight twice.
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& gradient = parameter.grad();
    if (!gradient.defined() || !seen.insert(parameter.unsafeGetTensorImpl()).second) continue;
    UnreducedGradients::instance().require_reduced(parameter);
    const bool is_piece = mark_of(gradient) != nullptr || shard_division_of(parameter) != nullptr;
    (is_piece ? gradients.pieces : gradients.wholes).push_back(gradient);
  }
  return gradients;
}

double joint_norm(const std::vector<at::Tensor>& gradients) {
  if (gradients.empty()) return 0;
  std::vector<at::Tensor> norms;
  norms.reserve(gradients.size());
  for (const at::Tensor& gradient : gradients) {
    const at::Tensor values = gradient.is_sparse() ? gradient.coalesce().values() : gradient;
    const auto precise = at::promote_types(values.scalar_type(), at::kFloat);
    norms.push_back(
        at::linalg_vector_norm(values, 2, std::nullopt, false, precise).to(gradients[0].device()));
  }
  const at::Tensor all = at::stack(norms);
  synchronize_stream(all.device());
  return all.cpu().to(at::kDouble).norm().item<double>();
}

double norm_over_ranks(const Group& group, const Gradients& gradients, const char* caller) {
  const at::NoGradGuard no_grad;
  const IgnoreMarks pieces_are_added_up;
  // Whole gradients are equal, but unlike processors round their norm differently. Take rank 0's.
  std::vector<double> parts{group.rank() == 0 ? joint_norm(gradients.wholes) : 0,
                            std::pow(joint_norm(gradients.pieces), 2)};
  // Otherwise a rank that has read no norm would count its GPU's work as a wait for rank 0.
  if (group.rank() != 0 && gradients.pieces.empty()) synchronize_stream(group.device());
  all_reduce(group, parts, Op::kSum, caller);
  return std::hypot(parts[0], std::sqrt(parts[1]));
}

}  // namespace

double gradient_norm(const Group& group, const std::vector<at::Tensor>& parameters,
                     const char* caller) {
  return norm_over_ranks(group, distinct_gradients(parameters), caller);
}

double clip_grad_norm(const Group& group, const std::vector<at::Tensor>& parameters, double max) {
  if (std::isnan(max) || max < 0) {
    throw Error("clip_grad_norm's limit is {}, but a norm is never below 0.", max);
  }
  const Gradients gradients = distinct_gradients(parameters);
  const double norm = norm_over_ranks(group, gradients, "ctx.clip_grad_norm");
  const double scale = max / (norm + kNormEpsilon);
  if (scale < 1 || std::isnan(norm)) {
    const at::NoGradGuard no_grad;
    for (const at::Tensor& gradient : gradients.wholes) gradient.mul_(scale);
    for (const at::Tensor& gradient : gradients.pieces) gradient.mul_(scale);
  }
  return norm;
}

}  // namespace ddplaunch
