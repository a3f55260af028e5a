#include "worker/graph/graph.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>

namespace ddplaunch {
namespace {

using torch::autograd::Node;

// Calls `visit` once for each node of the loss's graph, and says whether it is a Turn.
template <class Visit>
void walk_graph(const at::Tensor& loss, Visit visit) {
  std::vector<std::pair<const Node*, Turn*>> unvisited;
  ska::flat_hash_map<const Node*, Turn*> seen;
  const auto reach = [&](Node* node) -> Turn* {
    if (node == nullptr) return nullptr;
    const auto [found, is_new] = seen.emplace(node, nullptr);
    if (is_new) {
      found->second = dynamic_cast<Turn*>(node);
      unvisited.emplace_back(node, found->second);
    }
    return found->second;
  };
  reach(loss.grad_fn().get());
  while (!unvisited.empty()) {
    const auto [node, turn] = unvisited.back();
    unvisited.pop_back();
    visit(*node, turn);
    if (turn != nullptr && turn->fronts_leaves()) continue;
    for (const auto& edge : node->next_edges()) {
      const Turn* next = reach(edge.function.get());
      // Such a node has an edge for each of a block's weights, used or not.
      if (next != nullptr && next->fronts_leaves()) {
        reach(next->next_edge(edge.input_nr).function.get());
      }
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

Graph graph_of(const at::Tensor& loss) {
  if (!loss.requires_grad()) return {};
  if (loss.is_leaf()) return {.leaves = {loss}};
  Graph graph;
  walk_graph(loss, [&](const Node& node, Turn* turn) {
    if (const at::Tensor* leaf = leaf_at(&node)) graph.leaves.push_back(*leaf);
    if (turn != nullptr) graph.turns.push_back(turn);
  });
  return graph;
}

// Autograd runs nodes from the latest to the earliest, and a leaf is done after its first use.
Arrivals foresee_arrivals(const at::Tensor& loss) {
  if (!loss.requires_grad() || loss.is_leaf()) return {};
  std::vector<const Node*> nodes;
  walk_graph(loss, [&](const Node& node, Turn* /*turn*/) { nodes.push_back(&node); });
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
