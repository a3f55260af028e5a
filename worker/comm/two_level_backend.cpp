#include "worker/comm/two_level_backend.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

namespace ddplaunch {

TwoLevelBackend::TwoLevelBackend(C10dGroup gloo, const std::vector<std::vector<int>>& nodes,
                                 std::unique_ptr<Backend> within_node,
                                 std::unique_ptr<Backend> leaders)
    : Backend(std::move(gloo)),
      nodes_(std::ssize(nodes)),
      slots_(static_cast<std::size_t>(size())),
      within_node_(std::move(within_node)),
      leaders_(std::move(leaders)) {
  for (const auto& node : nodes) slots_per_node_ = std::max(slots_per_node_, std::ssize(node));
  std::int64_t first_slot = 0;
  for (const std::vector<int>& node : nodes) {
    std::int64_t slot = std::exchange(first_slot, first_slot + slots_per_node_);
    for (const int member : node) {
      if (member == rank()) ranks_on_own_node_ = std::ssize(node);
      slots_are_ranks_ = slots_are_ranks_ && slot == member;
      slots_[static_cast<std::size_t>(member)] = slot++;
    }
  }
  slots_are_ranks_ = slots_are_ranks_ && first_slot == size();
}

void TwoLevelBackend::barrier(const std::string& call) {
  within_node_->barrier(call);
  if (leaders_) leaders_->barrier(call);
  within_node_->barrier(call);
}

void TwoLevelBackend::broadcast(const std::string& call, const at::Tensor& bytes, int root) {
  const auto roots_node = static_cast<int>(slot_of(root) / slots_per_node_);
  const bool has_root = roots_node == slot_of(rank()) / slots_per_node_;
  if (has_root) {
    within_node_->broadcast(call, bytes, static_cast<int>(slot_of(root) % slots_per_node_));
  }
  if (leaders_) leaders_->broadcast(call, bytes, roots_node);
  if (!has_root) within_node_->broadcast(call, bytes, 0);
}

void TwoLevelBackend::broadcast_coalesced(const std::string& call, const Tensors& tensors) {
  if (leaders_) leaders_->broadcast_coalesced(call, tensors);
  within_node_->broadcast_coalesced(call, tensors);
}

void TwoLevelBackend::all_reduce_integers(const std::string& call, const at::Tensor& values,
                                          Op op) {
  within_node_->all_reduce_integers(call, values, op);
  if (leaders_) leaders_->all_reduce_integers(call, values, op);
  within_node_->broadcast(call, values, 0);
}

PendingReduction TwoLevelBackend::start_all_reduce(const std::string& call, const Tensors& tensors,
                                                   Op op) {
  PendingReduction results = within_node_->start_all_reduce(call, tensors, op);
  if (leaders_) results = leaders_->start_all_reduce(call, results(), op);
  return [this, call, results = std::move(results)] {
    Tensors finished = results();
    within_node_->broadcast_coalesced(call, finished);
    return finished;
  };
}

// Gloo's own reduce-scatter is an all-reduce, which sends twice as much as an all-to-all.
PendingTensor TwoLevelBackend::start_sum_of_rows(const std::string& call, const at::Tensor& table) {
  const std::int64_t width = table.size(1);
  const at::Tensor slots = slots_are_ranks_
                               ? table.clone()
                               : table.new_zeros({nodes_ * slots_per_node_, width})
                                     .index_copy_(0, at::tensor(slots_, at::kLong), table);
  within_node_->start_all_reduce(call, {slots.view(-1)}, Op::kSum)();
  PendingTensor terms;
  if (leaders_) {
    const std::vector<std::int64_t> bytes(static_cast<std::size_t>(nodes_),
                                          slots_per_node_ * width * table.element_size());
    terms = leaders_->start_all_to_all(bytes_of(slots), bytes, bytes);
  }
  return [this, call, terms, width, dtype = table.scalar_type()] {
    at::Tensor sums = at::empty({slots_per_node_, width}, dtype);
    if (terms) {
      const at::Tensor bytes = terms();
      at::sum_out(sums, at::from_blob(bytes.data_ptr(), {nodes_, slots_per_node_, width}, dtype),
                  0);
    }
    within_node_->broadcast(call, sums, 0);
    return sums[slot_of(rank()) % slots_per_node_].clone();  // A view would hold the others' rows.
  };
}

PendingTensor TwoLevelBackend::start_gather_of_rows(const std::string& call,
                                                    const at::Tensor& row) {
  const at::Tensor own_node = row.new_empty({slots_per_node_, row.numel()});
  const at::Tensor in_use = own_node.narrow(0, 0, ranks_on_own_node_);
  own_node.slice(0, ranks_on_own_node_).zero_();
  within_node_->start_all_gather(call, {row}, {in_use.numel()})({in_use});
  PendingTensor all_nodes;
  if (leaders_) all_nodes = leaders_->start_gather_of_rows(call, own_node.view(-1));
  return [this, call, all_nodes, width = row.numel()] {
    const std::array shape{nodes_ * slots_per_node_, width};
    const at::Tensor slots = all_nodes ? all_nodes().view(shape) : at::empty(shape, at::kByte);
    within_node_->broadcast(call, slots, 0);
    return slots_are_ranks_ ? slots : slots.index_select(0, at::tensor(slots_, at::kLong));
  };
}

}  // namespace ddplaunch
