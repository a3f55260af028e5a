#include "worker/parallel/static_graph.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

namespace ddplaunch {
namespace {

constexpr std::int64_t kCallsBetweenWalks = 100;

Error departure(const std::string& what) {
  return Error(
      "this rank's graph is not static: {}. With static_graph, every loss must use every trainable "
      "parameter of the replicas that .only allows, in the same way. Or turn that option off.",
      what);
}

Error unreached(const Parameter& parameter) {
  return departure("its loss does not depend on " + parameter.full_name());
}

Tensors trainable_parameters(const std::vector<Replica*>& replicas) {
  Tensors trainable;
  for (const Replica* replica : replicas) {
    for (const Parameter& parameter : replica->parameters()) {
      if (parameter.tensor().requires_grad()) trainable.push_back(parameter.tensor());
    }
  }
  return trainable;
}

}  // namespace

bool StaticGraph::applies_to(const std::vector<Replica*>& replicas) {
  const auto is_static = [](const Replica* replica) { return replica->options().static_graph; };
  return std::ranges::any_of(replicas, is_static) &&
         std::ranges::all_of(replicas, [&](Replica* replica) {
           return is_static(replica) || trainable_parameters({replica}).empty();
         });
}

bool StaticGraph::need_handshake(const std::vector<Replica*>& replicas) {
  return std::ranges::any_of(replicas, &Replica::needs_handshake);
}

Graph StaticGraph::graph_of(const at::Tensor& loss, const std::vector<Replica*>& replicas,
                            bool must_reach) {
  const std::int64_t number = CollectiveNode::latest_number();
  const bool may_have_changed =
      std::exchange(latest_node_number_, number) != number || need_handshake(replicas);
  const bool is_due = ++calls_ % kCallsBetweenWalks == 0;
  if (!needs_every_walk_ && !may_have_changed && !is_due && loss.grad_fn()) {
    return {.leaves = trainable_parameters(replicas)};
  }
  Graph graph = ddplaunch::graph_of(loss);
  std::unordered_set<TensorId> reached;
  for (const at::Tensor& leaf : graph.leaves) reached.insert(id_of(leaf));
  for (const Replica* replica : replicas) {
    for (const Parameter& parameter : replica->parameters()) {
      if (!parameter.tensor().requires_grad() || reached.erase(id_of(parameter.tensor())) > 0) {
        continue;
      }
      if (must_reach) throw unreached(parameter);
      graph.leaves.push_back(parameter.tensor());
    }
  }
  const bool has_more = !reached.empty() || !graph.nodes_with_hooks.empty() ||
                        graph.has_custom_functions || !graph.collective_nodes.empty();
  if (has_more && !needs_every_walk_ && !may_have_changed) {
    throw departure("it has a hook, a custom function or a leaf that the first graph lacked");
  }
  needs_every_walk_ = needs_every_walk_ || has_more;
  return graph;
}

void StaticGraph::require_all_reached(const std::vector<Replica*>& replicas) {
  for (const Replica* replica : replicas) {
    for (const Parameter& parameter : replica->parameters()) {
      if (parameter.still_expects_gradient()) throw unreached(parameter);
    }
  }
}

}  // namespace ddplaunch
