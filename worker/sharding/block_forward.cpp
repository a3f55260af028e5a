#include "worker/sharding/block_forward.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <utility>

#include "worker/graph/turns.h"

namespace ddplaunch {
namespace {

using torch::autograd::variable_list;

class BlockTurn : public Turn {
 public:
  BlockTurn(std::int64_t number, const variable_list& next, BlockTraffic& traffic,
            BlockTraffic::Block block)
      : Turn(number, torch::autograd::collect_next_edges(next)),
        traffic_(traffic),
        block_(std::move(block)) {}

  std::string name() const override { return block_->name(); }

 protected:
  void take(const std::function<void()>& work) {
    if (turns() == nullptr) {
      throw Error(
          "a gradient through {} needs every rank, so loss.backward() and torch::autograd::grad "
          "cannot compute it. Call ctx.backward(loss), or leave the block out of Sharded.",
          name());
    }
    turns()->take(*this, work);
  }

  BlockTraffic& traffic_;
  BlockTraffic::Block block_;
};

// It is made before the block's own nodes, and so runs after them.
class ReduceBlock final : public BlockTurn {
 public:
  ReduceBlock(std::int64_t number, BlockTraffic& traffic, const BlockTraffic::Block& block)
      : BlockTurn(number, block->shards(), traffic, block) {
    for (std::size_t index = 0; index < block->shards().size(); ++index) {
      add_input_metadata(zeros_for(index));
    }
  }

  bool fronts_leaves() const override { return true; }
  void sit_out() override { reduce(variable_list(num_inputs())); }

 protected:
  variable_list apply(variable_list&& gradients) override {
    take([&] { reduce(std::move(gradients)); });
    return variable_list(num_outputs());  // To return the pieces would be to wait for them.
  }

 private:
  at::Tensor zeros_for(std::size_t index) const {
    return at::zeros({}, block_->shards()[index].options()).expand(block_->shape(index));
  }

  void reduce(variable_list gradients) {
    traffic_.close();
    variable_list wholes;
    std::vector<std::pair<at::Tensor, double>> receivers;
    bool in_bfloat16 = false;
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      const at::Tensor& shard = block_->shards()[index];
      const auto delivery = turns()->deliveries.find(shard.unsafeGetTensorImpl());
      if (delivery == turns()->deliveries.end()) continue;
      wholes.push_back(gradients[index].defined() ? std::move(gradients[index]) : zeros_for(index));
      receivers.emplace_back(shard, delivery->second.scale);
      in_bfloat16 = delivery->second.in_bfloat16;
    }
    traffic_.reduce([&] {
      const Reduction reduction = start_reduce_scatter(
          block_->group(), name() + "'s reduce_scatter", std::move(wholes), in_bfloat16);
      return [reduction, receivers] {
        const variable_list pieces = reduction();
        for (std::size_t index = 0; index < pieces.size(); ++index) {
          const auto& [shard, scale] = receivers[index];
          if (shard.grad().defined()) {
            shard.grad().add_(pieces[index], scale);
          } else {
            shard.mutable_grad() = scale == 1 ? pieces[index] : pieces[index].mul_(scale);
          }
        }
      };
    });
  }
};

// It is made after the block's own nodes, and so runs before them, also before those of a loss
// that the block keeps on the side.
class OpenBlock final : public BlockTurn {
 public:
  OpenBlock(std::int64_t number, const variable_list& outputs, BlockTraffic& traffic,
            const BlockTraffic::Block& block, NodePtr reduce)
      : BlockTurn(number, outputs, traffic, block), reduce_(std::move(reduce)) {}

  Turn* partner() const override { return static_cast<Turn*>(reduce_.get()); }

  void sit_out() override {
    BlockTraffic::Block next;
    for (const Turn* turn : turns()->later()) {
      const auto* opener = dynamic_cast<const OpenBlock*>(turn);
      if (opener == nullptr) continue;
      next = opener->block_;
      break;
    }
    traffic_.open(block_, reduce_, next);
  }

 protected:
  variable_list apply(variable_list&& gradients) override {
    take([&] { sit_out(); });
    return std::move(gradients);
  }

 private:
  NodePtr reduce_;
};

}  // namespace

void run_block(BlockTraffic& traffic, const BlockTraffic::Block& block,
               const std::function<std::vector<at::Tensor*>()>& forward) {
  const std::int64_t first_number = Turn::draw_number();
  NodePtr reduce;
  if (torch::autograd::compute_requires_grad(block->shards())) {
    reduce = make_node<ReduceBlock>(first_number, traffic, block);
  }
  traffic.open_for_forward(block, reduce);
  const auto close = c10::make_scope_exit([&] { traffic.close(); });
  const std::vector<at::Tensor*> outputs = forward();
  block->require_unchanged();

  std::vector<at::Tensor*> places;
  variable_list differentiable;
  for (at::Tensor* output : outputs) {
    if (!output->defined()) continue;
    if (block->shares_memory_with(*output)) *output = output->clone();
    if (!torch::autograd::compute_requires_grad(*output)) continue;
    places.push_back(output);
    differentiable.push_back(*output);
  }
  const std::int64_t last_number = Turn::draw_number();
  if (places.empty()) return;
  const NodePtr open = make_node<OpenBlock>(last_number, differentiable, traffic, block, reduce);
  for (at::Tensor* output : places) {
    *output = output->tensor_data();  // It keeps the version, so a write in place is still seen.
    torch::autograd::set_history(*output, open);
  }
}

}  // namespace ddplaunch
