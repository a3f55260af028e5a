#pragma once

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <functional>
#include <memory>
#include <string_view>
#include <typeinfo>
#include <utility>

// Access to autograd's graph, which is private and differs between LibTorch versions.
namespace ddplaunch {

using torch::autograd::variable_list;

// A std::shared_ptr in 2.10, and a c10::intrusive_ptr in 2.14.
using NodePtr = decltype(torch::autograd::Edge::function);

template <class Derived, class Pointer = NodePtr, class... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<torch::autograd::Node>>) {
    return std::make_shared<Derived>(std::forward<Arguments>(arguments)...);
  } else {
    return c10::make_intrusive<Derived>(std::forward<Arguments>(arguments)...);
  }
}

// The node that adds to a leaf's .grad(). Null while the leaf is frozen.
inline NodePtr accumulator_of(const at::Tensor& leaf) {
  return torch::autograd::impl::grad_accumulator(leaf);
}

// Autograd runs a leaf's node on the stream that was current when that node was made.
inline void move_accumulator_to_current_stream(const at::Tensor& leaf) {
  if (const NodePtr node = accumulator_of(leaf)) {
    node->clear_input_metadata();
    node->add_input_metadata(leaf);
  }
}

// Null unless `node` is the accumulator of a trainable leaf. The node owns the result.
inline const at::Tensor* leaf_at(const torch::autograd::Node* node) {
  if (node == nullptr || !node->next_edges().empty()) return nullptr;
  const auto* accumulator = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
  return accumulator != nullptr && accumulator->variable.requires_grad() ? &accumulator->variable
                                                                         : nullptr;
}

// Calls `hook` after each run of `node`. Returns a function that removes the hook.
inline std::function<void()> run_after(const NodePtr& node, std::function<void()> hook) {
  const auto key = node->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
      [hook = std::move(hook)](const variable_list& outputs, const variable_list& /*inputs*/) {
        hook();
        return outputs;
      }));
  return [node, key] { node->del_post_hook(key); };
}

// Whether the trainer has given this node, or a tensor that it made, a hook or retain_grad().
inline bool has_gradient_hooks(torch::autograd::Node& node) {
  if (!node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty()) return true;
  return !node.next_edges().empty() && (!node.pre_hooks().empty() || !node.post_hooks().empty());
}

inline bool has_gradient_hooks(const at::Tensor& leaf) {
  return leaf.requires_grad() && !torch::autograd::impl::hooks(leaf).empty();
}

// Whether the node is the backward of a torch::autograd::Function.
inline bool is_custom_function(const torch::autograd::Node& node) {
  return std::string_view(typeid(node).name()).starts_with("N5torch8autograd7CppNodeI");
}

inline void send_gradient_to(const at::Tensor& tensor, const NodePtr& node, std::size_t input) {
  torch::autograd::impl::set_gradient_edge(tensor, {node, static_cast<std::uint32_t>(input)});
}

inline void remove_from_graph(const at::Tensor& tensor) {
  tensor.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
}

}  // namespace ddplaunch
