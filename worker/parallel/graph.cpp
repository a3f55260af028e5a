#include "worker/parallel/graph.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>

namespace ddplaunch {
namespace {

using torch::autograd::Node;

// Calls `visit` once for each node of the loss's graph.
template <class Visit>
void walk_graph(const at::Tensor& loss, Visit visit) {
  std::vector<const Node*> unvisited{loss.grad_fn().get()};
  ska::flat_hash_set<const Node*> seen;
  while (!unvisited.empty()) {
    const Node* node = unvisited.back();
    unvisited.pop_back();
    visit(*node);
    for (const auto& edge : node->next_edges()) {
      const Node* next = edge.function.get();
      if (next != nullptr && seen.insert(next).second) unvisited.push_back(next);
    }
  }
}

// Null if the node is no leaf's.
const at::Tensor* leaf_at(const Node* node) {
  if (node == nullptr || !node->next_edges().empty()) return nullptr;
  const auto* accumulator = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
  return accumulator != nullptr && accumulator->variable.requires_grad() ? &accumulator->variable
                                                                         : nullptr;
}

}  // namespace

std::vector<at::Tensor> leaves_of(const at::Tensor& loss) {
  if (!loss.requires_grad()) return {};
  if (loss.is_leaf()) return {loss};
  std::vector<at::Tensor> leaves;
  walk_graph(loss, [&](const Node& node) {
    if (const at::Tensor* leaf = leaf_at(&node)) leaves.push_back(*leaf);
  });
  return leaves;
}

// Autograd runs nodes from the latest to the earliest, and a leaf is done after its first use.
Arrivals foresee_arrivals(const at::Tensor& loss) {
  if (!loss.requires_grad() || loss.is_leaf()) return {};
  std::vector<const Node*> nodes;
  walk_graph(loss, [&](const Node& node) { nodes.push_back(&node); });
  std::ranges::stable_sort(nodes, std::greater(), &Node::sequence_nr);
  Arrivals arrivals;
  std::int64_t turn = 0;
  for (const Node* node : nodes) {
    for (const auto& edge : node->next_edges()) {
      if (const at::Tensor* leaf = leaf_at(edge.function.get())) {
        arrivals[leaf->unsafeGetTensorImpl()] = ++turn;
      }
    }
  }
  return arrivals;
}

}  // namespace ddplaunch
