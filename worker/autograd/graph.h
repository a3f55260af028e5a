#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "worker/compat/autograd.h"
#include "worker/compat/tensors.h"

namespace ddplaunch {

class CollectiveSchedule;

// An autograd node that communicates. All ranks must run all such nodes, in the same order.
class CollectiveNode : public torch::autograd::Node {
 public:
  // A collective forward takes its numbers even if it makes no nodes, so that all ranks agree.
  static std::int64_t next_number();
  static std::int64_t latest_number();

  CollectiveNode(std::int64_t number, torch::autograd::edge_list edges)
      : Node(std::move(edges)), number_(number) {}

  // Communicates as apply() would, on a rank whose backward does not reach this node.
  virtual void run_with_zeros() = 0;
  // Another node that must run too, even if the loss does not reach it.
  virtual CollectiveNode* partner() const { return nullptr; }
  // True if the other ranks' losses depend on this rank's input.
  virtual bool couples_ranks() const { return false; }
  // True if that also holds for a rank with no samples.
  virtual bool couples_empty_ranks() const { return false; }
  // True if the gradients of the nodes that follow it are terms of a sum over a tensor group.
  virtual bool is_tensor_parallel() const { return false; }
  // True if input i is the gradient of the parameter behind edge i.
  virtual bool inputs_match_edges() const { return false; }

 protected:
  CollectiveSchedule* schedule() const { return schedule_; }  // Null outside of ctx.backward.
  // Runs `work` at this node's place in the schedule, if there is a schedule.
  void in_order(const std::function<void()>& work);
  // Passes `gradient` to `exchange`, which sums over the ranks, in a unit that all ranks share.
  at::Tensor exchange_gradient(const at::Tensor& gradient,
                               const std::function<at::Tensor(const at::Tensor&)>& exchange) const;

 private:
  friend class CollectiveSchedule;

  std::int64_t number_;
  CollectiveSchedule* schedule_ = nullptr;
};

// Runs the collective nodes of one ctx.backward in the reverse order of their forward calls.
class CollectiveSchedule {
 public:
  // How to reduce an FSDP parameter's gradient.
  struct ShardReduction {
    double scale;
    bool in_bfloat16;
    bool ends_accumulation;
  };

  explicit CollectiveSchedule(const std::vector<CollectiveNode*>& found);
  CollectiveSchedule(const CollectiveSchedule&) = delete;
  CollectiveSchedule& operator=(const CollectiveSchedule&) = delete;
  ~CollectiveSchedule();

  const std::vector<CollectiveNode*>& nodes() const { return order_; }
  // Equal on ranks that have the same nodes. A sum of many does not overflow.
  std::int64_t digest() const;

  // Runs `work` for `node`. Earlier nodes that autograd has skipped first run with zeros.
  void run(const CollectiveNode& node, const std::function<void()>& work);
  // The nodes after the one that is running.
  c10::ArrayRef<CollectiveNode*> remaining() const { return c10::ArrayRef(order_).slice(begun_); }
  // Call it after autograd has finished.
  void run_remaining_with_zeros() { advance_to(order_.size()); }

  std::function<void()> before_node = [] {};
  std::function<void()> after_node = [] {};
  double deferred_scale = 1;  // As in BackwardPlan.
  // Equal on all ranks. An FSDP parameter that is not listed gets no gradient.
  std::unordered_map<TensorId, ShardReduction> shard_reductions;

 private:
  void advance_to(std::size_t place);
  void run_next(const std::function<void()>& work);

  std::vector<CollectiveNode*> order_;
  std::mutex mutex_;
  std::size_t begun_ = 0;
};

// What a loss's autograd graph reaches.
struct Graph {
  std::vector<at::Tensor> leaves{};  // The tensors whose .grad() loss.backward() would add to.
  std::vector<CollectiveNode*> collective_nodes{};  // They live as long as the loss does.
  std::vector<torch::autograd::Node*> nodes_with_hooks{};
  bool has_custom_functions = false;
};

Graph graph_of(const at::Tensor& loss);

// Gives each leaf a number from 1 up. A higher number means that its gradient is ready later.
using GradientOrder = std::unordered_map<TensorId, std::int64_t>;
GradientOrder predict_gradient_order(const at::Tensor& loss);

// For each leaf, how many of the schedule's nodes have run when its gradient is ready, at most. It
// gives nothing if the graph is from several threads or devices, as their timing decides that.
std::optional<GradientOrder> count_nodes_before_gradients(const at::Tensor& loss,
                                                          const CollectiveSchedule& schedule,
                                                          c10::Device device);

}  // namespace ddplaunch
