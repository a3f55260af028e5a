#include "worker/compiled/graph.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "worker/compat/autograd.h"
#include "worker/compat/operator_modes.h"
#include "worker/compat/saved_tensor_hooks.h"
#include "worker/compat/tensors.h"
#include "worker/model/shard_guard.h"

namespace ddplaunch {
namespace {

constexpr std::uintptr_t kGpuAlignmentBytes = 16;

at::DimVector evaluate_all(const std::vector<SizeExpression>& expressions,
                           const DynamicSizes& sizes) {
  at::DimVector values;
  for (const SizeExpression& expression : expressions) {
    values.push_back(evaluate(expression, sizes));
  }
  return values;
}

// The code has the strides built in, and would silently read other ones in the wrong order.
at::Tensor with_strides(const at::Tensor& values, const ddpm::Layout& layout,
                        const DynamicSizes& sizes) {
  const at::DimVector strides = evaluate_all(layout.strides, sizes);
  const bool is_aligned =
      values.is_cpu() || values.storage_offset() * values.itemsize() % kGpuAlignmentBytes == 0;
  bool fits = is_aligned && !values.is_conj() && !values.is_neg();
  for (std::int64_t dim = 0; fits && dim < values.dim(); ++dim) {
    fits = values.size(dim) <= 1 || values.stride(dim) == strides[dim];
  }
  if (fits) return values;
  const at::NoGradGuard same_values;
  at::Tensor copy = at::empty_strided(values.sizes(), strides, values.options());
  overwrite(copy, values);
  return copy;
}

// Casts `inputs` themselves, so that autograd sees the casts. The result has the code's strides.
std::vector<at::Tensor> fit_inputs(const CompiledGraph& graph, std::vector<at::Tensor>& inputs,
                                   const DynamicSizes& sizes) {
  std::vector<at::Tensor> fitted;
  for (at::Tensor& input : inputs) {
    const ddpm::Layout& layout = graph.plan.forward.inputs.at(fitted.size());
    const at::ScalarType dtype = ddpm::dtype_named(layout.dtype);
    // The guard of a freed weight throws at any operator, and compiled code would bypass it.
    if (input.scalar_type() != dtype || guard_of(input) != nullptr) input = input.to(dtype);
    if (const at::DimVector shape = evaluate_all(layout.shape, sizes); input.sizes() != shape) {
      throw Error("{} takes the shape {}, and gets {}. Do not resize its parameters or buffers.",
                  graph.name, shape, input.sizes().vec());
    }
    fitted.push_back(with_strides(input, layout, sizes));
  }
  return fitted;
}

// Only tensors can enter compiled code, so the dynamic sizes are the shape of an empty one.
std::vector<at::Tensor> run_with_sizes(CompiledLibrary& library, std::vector<at::Tensor> inputs,
                                       const DynamicSizes& sizes, c10::Device device,
                                       const std::string& name) {
  at::DimVector shape{0};
  shape.append(sizes.begin(), sizes.end());
  inputs.insert(inputs.begin(), at::empty_strided(shape, at::DimVector(shape.size(), 1), device));
  return library.run(std::move(inputs), device, name);
}

// Results may be views of inputs and of each other, which autograd does not know. With a shared
// version, it still notices a change in place to something that backward needs.
void share_versions(const std::vector<at::Tensor>& inputs, std::vector<at::Tensor>& results) {
  std::unordered_map<StorageId, const at::Tensor*> first_user;
  for (const at::Tensor& input : inputs) {
    if (!input.is_inference()) first_user.emplace(storage_id_of(input), &input);
  }
  for (at::Tensor& result : results) {
    if (!result.defined()) continue;
    result = result.variable_data();
    share_version(result, *first_user.emplace(storage_id_of(result), &result).first->second);
  }
}

class CompiledBackward final : public torch::autograd::Node {
 public:
  CompiledBackward(const variable_list& next, std::shared_ptr<const CompiledGraph> graph,
                   DynamicSizes sizes, c10::Device device)
      : Node(torch::autograd::collect_next_edges(next)),
        graph_(std::move(graph)),
        sizes_(std::move(sizes)),
        device_(device) {}

  void save(const at::Tensor& tensor) { saved_.emplace_back(tensor, /*is_output=*/false); }

  std::string name() const override { return graph_->name; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (auto& saved : saved_) saved.reset_data();
  }

 protected:
  variable_list apply(variable_list&& tangents) override {
    if (at::GradMode::is_enabled()) {
      throw Error(
          "{} has no second derivative, which create_graph asks for. Write that part in C++.",
          name());
    }
    const ObserveOperators hidden(nullptr);
    std::vector<at::Tensor> inputs = inputs_for(std::move(tangents));
    // The code can then free each activation after its last use.
    if (!backward_retains_graph()) release_variables();
    variable_list gradients =
        run_with_sizes(*graph_->backward, std::move(inputs), sizes_, device_, name());
    // Autograd keeps a weight's gradient as it comes, and clipping would scale a shared one twice.
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      if (leaf_at(next_edge(index).function.get()) != nullptr && shares_memory(gradients[index])) {
        gradients[index] = gradients[index].clone();
      }
    }
    return gradients;
  }

 private:
  std::vector<at::Tensor> inputs_for(variable_list tangents) {
    const std::scoped_lock lock(mutex_);
    std::vector<at::Tensor> inputs;
    inputs.reserve(saved_.size() + tangents.size());
    for (const auto& saved : saved_) inputs.push_back(saved.unpack());
    for (std::size_t index = 0; index < tangents.size(); ++index) {
      // NOLINTNEXTLINE(bugprone-unchecked-optional-access): this node is its backward.
      const ddpm::Layout& layout = graph_->plan.backward.value().inputs.at(inputs.size());
      if (!tangents[index].defined()) tangents[index] = input_metadata(index).zeros_like();
      inputs.push_back(with_strides(tangents[index], layout, sizes_));
    }
    return inputs;
  }

  std::shared_ptr<const CompiledGraph> graph_;
  DynamicSizes sizes_;
  c10::Device device_;
  std::vector<torch::autograd::SavedVariable> saved_;
};

}  // namespace

std::vector<at::Tensor> CompiledGraph::call(std::vector<at::Tensor> inputs,
                                            const DynamicSizes& sizes, c10::Device device) const {
  const std::vector<at::Tensor> fitted = fit_inputs(*this, inputs, sizes);
  variable_list next;
  for (const std::size_t index : plan.gradients) next.push_back(inputs.at(index));
  const bool has_backward = backward && torch::autograd::compute_requires_grad(next);

  std::vector<at::Tensor> written;
  std::vector<at::Tensor> before = fitted;
  for (const std::size_t index : plan.written) {
    written.push_back(fitted.at(index));
    if (has_backward && std::ranges::count(plan.saved, index) > 0) {
      before[index] = fitted[index].clone();
    }
  }
  std::vector<at::Tensor> results = as_one_operator(
      name, fitted, written, [&] { return run_with_sizes(*forward, fitted, sizes, device, name); });
  for (const std::size_t index : plan.written) {
    fitted[index].is_same(inputs[index]) ? bump_version(inputs[index])
                                         : overwrite(inputs[index], fitted[index]);
  }

  if (at::GradMode::is_enabled()) share_versions(before, results);
  if (has_backward) {
    const auto node = make_node<CompiledBackward>(next, shared_from_this(), sizes, device);
    for (const std::size_t index : plan.saved) {
      const bool is_input = index < before.size();
      const at::Tensor& saved = is_input ? before[index] : results.at(index - before.size());
      // An output gets this node as its history, and the node must not own itself. Some attention
      // kernels leave a result undefined.
      node->save(is_input || !saved.defined() ? saved : saved.tensor_data());
    }
    for (const std::size_t index : plan.differentiable) {
      torch::autograd::set_history(results.at(index), node);
    }
  }
  results.resize(plan.outputs);
  return results;
}

}  // namespace ddplaunch
