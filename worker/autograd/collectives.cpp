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
  };

  CollectiveBackward(std::int64_t number, const at::Tensor& input, const Tensors& outputs,
                     Rule rule)
      : CollectiveNode(number, torch::autograd::collect_next_edges(input)),
        options_(input.options()),
        rule_(std::move(rule)) {
    for (const at::Tensor& output : outputs) shapes_.push_back(output.sizes().vec());
  }

  std::string name() const override { return rule_.name; }
  bool couples_ranks() const override { return true; }
  bool couples_empty_ranks() const override { return true; }
  void run_with_zeros() override { differentiate(variable_list(shapes_.size())); }

 protected:
  variable_list apply(variable_list&& gradients) override {
    if (at::GradMode::is_enabled()) {
      throw Error("{} has no second derivative. Compute that part without it.", name());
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
Tensors differentiable(const at::Tensor& input, const std::function<Tensors()>& communicate,
                       MakeRule make_rule) {
  Tensors outputs = Recomputation::communicate_once(communicate);
  for (at::Tensor& output : outputs) output = output.clone();  // The trainer may change them.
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

}  // namespace

// Each rank needs the sum of the gradients of its own part. That is a reduce-scatter, once the
// parts have one length.
Tensors all_gather_with_grad(const ProcessGroup& group, const at::Tensor& tensor) {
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
    const auto exchange = [&group, shape = tensor.sizes().vec()](const at::Tensor& rows) {
      const at::Tensor own =
          start_reduce_scatter(group, "all_gather_with_grad's backward", {rows}, false)()[0];
      return own.narrow(0, 0, c10::multiply_integers(shape)).view(shape);
    };
    return {"all_gather_with_grad", pack, exchange};
  };
  return differentiable(tensor, [&] { return all_gather(group, tensor); }, make_rule);
}

at::Tensor all_reduce_with_grad(const ProcessGroup& group, const at::Tensor& tensor, Op op) {
  if (op != Op::kSum && op != Op::kMean) {
    throw Error(
        "all_reduce_with_grad takes Op::kSum or kMean. For a minimum or a maximum, stack the "
        "result of all_gather_with_grad and reduce that.");
  }
  const auto make_rule = [&](const Tensors& /*result*/) -> CollectiveBackward::Rule {
    return {"all_reduce_with_grad", [](const Tensors& gradients) { return gradients[0]; },
            [&group, op](const at::Tensor& gradient) { return reduced_copy(group, gradient, op); }};
  };
  return differentiable(
      tensor, [&] { return Tensors{reduced_copy(group, tensor, op)}; }, make_rule)[0];
}

}  // namespace ddplaunch
