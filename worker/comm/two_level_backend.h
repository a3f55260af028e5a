#pragma once

#include <memory>
#include <vector>

#include "worker/comm/backend.h"

namespace ddplaunch {

// Collectives of host tensors, for a group that has several nodes and several ranks on a node. The
// ranks of a node use shared memory. The first of them is the node's leader, and only the leaders
// use Gloo. So one copy of the values goes between two nodes.
//
// Finishing a collective uses shared memory too, so all members must finish in the same order.
class TwoLevelBackend final : public Backend {
 public:
  // `nodes` has the group's ranks on each node. `leaders` is null unless this rank is one.
  TwoLevelBackend(C10dGroup gloo, const std::vector<std::vector<int>>& nodes,
                  std::unique_ptr<Backend> within_node, std::unique_ptr<Backend> leaders);

  void barrier(const std::string& call) override;
  void broadcast(const std::string& call, const at::Tensor& bytes, int root) override;
  void broadcast_coalesced(const std::string& call, const Tensors& tensors) override;
  void all_reduce_integers(const std::string& call, const at::Tensor& values, Op op) override;
  PendingReduction start_all_reduce(const std::string& call, const Tensors& tensors,
                                    Op op) override;
  PendingTensor start_sum_of_rows(const std::string& call, const at::Tensor& table) override;
  PendingTensor start_gather_of_rows(const std::string& call, const at::Tensor& row) override;

  // The network idles until the first bucket is full, and a call of Gloo costs little beside this.
  std::size_t max_bucket_bytes() const override { return std::size_t{4} << 20U; }
  void heartbeat() override { within_node_->heartbeat(); }

 private:
  // Between the nodes, a table has the same number of slots for each node. Each rank's row is in
  // one slot.
  std::int64_t slot_of(int member) const { return slots_[static_cast<std::size_t>(member)]; }

  std::int64_t nodes_;
  std::int64_t slots_per_node_ = 0;
  std::int64_t ranks_on_own_node_ = 0;
  std::vector<std::int64_t> slots_;
  bool slots_are_ranks_ = true;
  std::unique_ptr<Backend> within_node_;
  std::unique_ptr<Backend> leaders_;
};

}  // namespace ddplaunch
