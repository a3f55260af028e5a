#include "worker/autograd/graph.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "common/error.h"
#include "worker/autograd/recomputation.h"

namespace ddplaunch {
namespace {

using torch::autograd::Node;

std::atomic<std::int64_t> latest_node_number = 0;

// Calls `visit` once for each node. Its second argument is null unless the node is a collective.
template <class Visit>
void walk_graph(const at::Tensor& loss, Visit visit) {
  std::vector<std::pair<Node*, CollectiveNode*>> unvisited;
  ska::flat_hash_map<const Node*, CollectiveNode*> seen;
  const auto reach = [&](Node* node) -> CollectiveNode* {
    if (node == nullptr) return nullptr;
    const auto [found, is_new] = seen.emplace(node, nullptr);
    if (is_new) {
      found->second = dynamic_cast<CollectiveNode*>(node);
      unvisited.emplace_back(node, found->second);
    }
    return found->second;
  };
  reach(loss.grad_fn().get());
  while (!unvisited.empty()) {
    const auto [node, collective] = unvisited.back();
    unvisited.pop_back();
    visit(*node, collective);
    if (collective != nullptr && collective->inputs_match_edges()) continue;
    for (const auto& edge : node->next_edges()) {
      const CollectiveNode* next = reach(edge.function.get());
      // Such a node has an edge for every weight of an FSDP block. Follow only the used ones.
      if (next != nullptr && next->inputs_match_edges()) {
        reach(next->next_edge(edge.input_nr).function.get());
      }
    }
  }
}

}  // namespace

std::int64_t CollectiveNode::next_number() {
  return Recomputation::is_rerunning() ? 0 : ++latest_node_number;  // A rerun's nodes never run.
}

std::int64_t CollectiveNode::latest_number() { return latest_node_number; }

void CollectiveNode::in_order(const std::function<void()>& work) {
  schedule_ != nullptr ? schedule_->run(*this, work) : work();
}

at::Tensor CollectiveNode::exchange_gradient(
    const at::Tensor& gradient,
    const std::function<at::Tensor(const at::Tensor&)>& exchange) const {
  const double scale = schedule_ != nullptr ? schedule_->deferred_scale : 1;
  return scale == 1 ? exchange(gradient) : exchange(gradient * scale) / scale;
}

CollectiveSchedule::CollectiveSchedule(const std::vector<CollectiveNode*>& found) : order_(found) {
  for (const CollectiveNode* node : found) {
    if (node->partner() != nullptr) order_.push_back(node->partner());
  }
  std::ranges::sort(order_, std::greater(), &CollectiveNode::number_);
  order_.erase(std::ranges::unique(order_).begin(), order_.end());
  for (CollectiveNode* node : order_) node->schedule_ = this;
}

CollectiveSchedule::~CollectiveSchedule() {
  for (CollectiveNode* node : order_) node->schedule_ = nullptr;
}

std::int64_t CollectiveSchedule::digest() const {
  std::uint64_t digest = 0;
  for (const CollectiveNode* node : order_) {
    digest = digest * 1'000'003 + static_cast<std::uint64_t>(node->number_);
  }
  return static_cast<std::int64_t>(digest % ((std::uint64_t{1} << 40U) - 87));
}

void CollectiveSchedule::run(const CollectiveNode& node, const std::function<void()>& work) {
  const std::scoped_lock lock(mutex_);
  const auto place = static_cast<std::size_t>(std::ranges::find(order_, &node) - order_.begin());
  if (place < begun_) {
    throw Error(
        "backward came to {} out of order, which the other ranks cannot follow. Run the forward of "
        "Sharded and SyncBatchNorm modules on one thread, and keep parallel branches with them on "
        "one device.",
        node.name());
  }
  advance_to(place);
  run_next(work);
}

void CollectiveSchedule::advance_to(std::size_t place) {
  while (begun_ < place) run_next([node = order_[begun_]] { node->run_with_zeros(); });
}

void CollectiveSchedule::run_next(const std::function<void()>& work) {
  before_node();
  ++begun_;
  work();
  after_node();
}

Graph graph_of(const at::Tensor& loss) {
  if (!loss.requires_grad()) return {};
  if (loss.is_leaf()) return {.leaves = {loss}};
  Graph graph;
  walk_graph(loss, [&](Node& node, CollectiveNode* collective) {
    if (const at::Tensor* leaf = leaf_at(&node)) graph.leaves.push_back(*leaf);
    if (collective != nullptr) graph.collective_nodes.push_back(collective);
    if (has_gradient_hooks(node)) graph.nodes_with_hooks.push_back(&node);
    if (is_custom_function(node)) graph.has_custom_functions = true;
  });
  return graph;
}

// Autograd runs the newest node first, so a leaf's gradient is ready after the leaf's first use.
GradientOrder predict_gradient_order(const at::Tensor& loss) {
  if (!loss.requires_grad() || loss.is_leaf()) return {};
  std::vector<const Node*> nodes;
  walk_graph(loss, [&](const Node& node, CollectiveNode* /*unused*/) { nodes.push_back(&node); });
  std::ranges::stable_sort(nodes, std::greater(), &Node::sequence_nr);

  GradientOrder order;
  std::int64_t number = 0;
  for (const Node* node : nodes) {
    for (const auto& edge : node->next_edges()) {
      if (const at::Tensor* leaf = leaf_at(edge.function.get())) order[id_of(*leaf)] = ++number;
    }
  }
  return order;
}

// If every node is newer than those that it feeds, autograd runs them strictly from new to old.
std::optional<GradientOrder> count_nodes_before_gradients(const at::Tensor& loss,
                                                          const CollectiveSchedule& schedule,
                                                          c10::Device device) {
  const std::vector<CollectiveNode*>& order = schedule.nodes();
  bool is_predictable = std::ranges::is_sorted(order, std::greater(), &Node::sequence_nr);
  GradientOrder counts;
  walk_graph(loss, [&](Node& node, CollectiveNode* /*unused*/) {
    is_predictable = is_predictable && node.device() == device;
    for (const auto& edge : node.next_edges()) {
      const Node* next = edge.function.get();
      if (const at::Tensor* leaf = leaf_at(next)) {
        const auto later =
            std::ranges::upper_bound(order, node.sequence_nr(), std::greater(), &Node::sequence_nr);
        std::int64_t& count = counts[id_of(*leaf)];
        count = std::max<std::int64_t>(count, later - order.begin());
      } else if (next != nullptr && !next->next_edges().empty()) {
        is_predictable = is_predictable && next->sequence_nr() < node.sequence_nr();
      }
    }
  });
  return is_predictable ? std::optional(std::move(counts)) : std::nullopt;
}

}  // namespace ddplaunch
