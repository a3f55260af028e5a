#include "worker/autograd/collectives.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "worker/autograd/graph.h"
#include "worker/autograd/recomputation.h"
#include "worker/comm/collectives.h"

namespace ddplaunch {
namespace {

// The backward of a collective of one tensor.
class CollectiveBackward final : public CollectiveNode {
 public:
  struct Rule {
    std::string name;
    std::function<at::Tensor(const Tensors& of_outputs)> pack;
    std::function<at::Tensor(const at::Tensor& packed)> exchange;
    // The ranks of a tensor group have one weight, so none needs a gradient from an empty rank.
    bool is_tensor_parallel = false;
  };

  CollectiveBackward(std::int64_t number, const at::Tensor& input, const Tensors& outputs,
                     Rule rule)
      : CollectiveNode(number, torch::autograd::collect_next_edges(input)),
        options_(input.options()),
        rule_(std::move(rule)) {
    for (const at::Tensor& output : outputs) shapes_.push_back(output.sizes().vec());
  }

  std::string name() const override { return rule_.name; }
  bool couples_ranks() const override { return !is_tensor_parallel(); }
  bool couples_empty_ranks() const override { return !is_tensor_parallel(); }
  bool is_tensor_parallel() const override { return rule_.is_tensor_parallel; }
  void run_with_zeros() override { differentiate(variable_list(shapes_.size())); }

 protected:
  variable_list apply(variable_list&& gradients) override {
    if (at::GradMode::is_enabled()) {
      throw Error("{} has no second derivative. Compute that part without it.", name());
    }
    if (is_tensor_parallel() && schedule() == nullptr) {
      throw Error(
          "a gradient through a tensor-parallel layer is a sum over ranks, so loss.backward() and "
          "torch::autograd::grad cannot compute it. Call ctx.backward(loss).");
    }
    at::Tensor result;
    in_order([&] { result = differentiate(gradients); });
    return {result};
  }

 private:
  at::Tensor differentiate(variable_list gradients) const {
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      if (!gradients[index].defined()) gradients[index] = at::zeros(shapes_[index], options_);
    }
    return exchange_gradient(rule_.pack(gradients), rule_.exchange);
  }

  at::TensorOptions options_;
  std::vector<std::vector<std::int64_t>> shapes_;
  Rule rule_;
};

// Collective. `communicate` gives the values, and `make_rule` gets them.
template <class MakeRule>
Tensors differentiable(const ProcessGroup& group, const at::Tensor& input,
                       const std::function<Tensors()>& communicate, MakeRule make_rule) {
  Tensors outputs = Recomputation::communicate_once(communicate);
  // The trainer may change them. A rerun needs the first values, and views share one version.
  if (Recomputation::current() != nullptr || outputs[0].is_view() || outputs.size() > 1) {
    for (at::Tensor& output : outputs) output = output.clone();
  }
  // Groups may evaluate different numbers of batches, and must still agree on the next number.
  if (!at::GradMode::is_enabled() && group.members().id != proto::kWorldGroup) return outputs;
  const std::int64_t number = CollectiveNode::next_number();
  if (!torch::autograd::compute_requires_grad(input)) return outputs;
  const NodePtr node = make_node<CollectiveBackward>(number, input, outputs, make_rule(outputs));
  for (const at::Tensor& output : outputs) torch::autograd::set_history(output, node);
  return outputs;
}

at::Tensor reduced_copy(const ProcessGroup& group, const at::Tensor& tensor, Op op) {
  at::Tensor copy = tensor.defined() ? tensor.detach().clone() : tensor;
  all_reduce(group, copy, op);
  return copy;
}

CollectiveBackward::Rule rule_of_reduction(const ProcessGroup& group, const char* name, Op op) {
  return {name, [](const Tensors& gradients) { return gradients[0]; },
          [&group, op](const at::Tensor& gradient) { return reduced_copy(group, gradient, op); }};
}

// Each rank needs the sum of the gradients of its own part. That is a reduce-scatter, once the
// parts have one length.
Tensors differentiable_gather(const ProcessGroup& group, const at::Tensor& tensor,
                              const std::string& name, bool is_tensor_parallel) {
  const auto make_rule = [&](const Tensors& parts) -> CollectiveBackward::Rule {
    std::int64_t longest = 1;
    for (const at::Tensor& part : parts) longest = std::max(longest, part.numel());
    const auto pack = [longest](const Tensors& gradients) {
      Tensors rows;
      for (const at::Tensor& part : gradients) {
        rows.push_back(at::constant_pad_nd(part.flatten(), {0, longest - part.numel()}));
      }
      return at::cat(rows);
    };
    const auto exchange = [&group, name, shape = tensor.sizes().vec()](const at::Tensor& rows) {
      const at::Tensor own = start_reduce_scatter(group, name + "'s backward", {rows}, false)()[0];
      return own.narrow(0, 0, c10::multiply_integers(shape)).view(shape);
    };
    return {name, pack, exchange, is_tensor_parallel};
  };
  return differentiable(group, tensor, [&] { return all_gather(group, tensor); }, make_rule);
}

}  // namespace

Tensors all_gather_with_grad(const ProcessGroup& group, const at::Tensor& tensor) {
  return differentiable_gather(group, tensor, "all_gather_with_grad", false);
}

Tensors gather_over_tensor_group(const ProcessGroup& group, const at::Tensor& part) {
  return differentiable_gather(group, part, "gather_features", true);
}

at::Tensor sum_over_tensor_group(const ProcessGroup& group, const at::Tensor& term) {
  const auto sum = [&] {
    const at::Tensor values = term.tensor_data();
    all_reduce(group, values, Op::kSum);
    return Tensors{values};
  };
  return differentiable(group, term, sum, [&](const Tensors& /*result*/) {
    CollectiveBackward::Rule rule = rule_of_reduction(group, "a tensor-parallel layer", Op::kSum);
    rule.is_tensor_parallel = true;
    return rule;
  })[0];
}

at::Tensor all_reduce_with_grad(const ProcessGroup& group, const at::Tensor& tensor, Op op) {
  if (op != Op::kSum && op != Op::kMean) {
    throw Error(
        "all_reduce_with_grad takes Op::kSum or kMean. For a minimum or a maximum, stack the "
        "result of all_gather_with_grad and reduce that.");
  }
  const auto make_rule = [&](const Tensors& /*result*/) {
    return rule_of_reduction(group, "all_reduce_with_grad", op);
  };
  return differentiable(
      group, tensor, [&] { return Tensors{reduced_copy(group, tensor, op)}; }, make_rule)[0];
}

}  // namespace ddplaunch
