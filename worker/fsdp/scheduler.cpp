#include "worker/fsdp/scheduler.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "worker/autograd/graph.h"
#include "worker/autograd/recomputation.h"
#include "worker/capture/recording.h"
#include "worker/comm/collectives.h"

namespace ddplaunch {
namespace {

class FsdpNode : public CollectiveNode {
 public:
  FsdpNode(std::int64_t number, const variable_list& next, FsdpScheduler& fsdp,
           FsdpScheduler::Block block)
      : CollectiveNode(number, torch::autograd::collect_next_edges(next)),
        fsdp_(fsdp),
        block_(std::move(block)) {}

  std::string name() const override { return block_->name(); }

 protected:
  void run_in_order(const std::function<void()>& work) {
    if (schedule() == nullptr) {
      throw Error(
          "a gradient through {} needs every rank, so loss.backward() and torch::autograd::grad "
          "cannot compute it. Call ctx.backward(loss), or leave the block out of Sharded.",
          name());
    }
    schedule()->run(*this, work);
  }

  FsdpScheduler& fsdp_;
  FsdpScheduler::Block block_;
};

// This node is made before the block's own nodes, so it runs after them.
class ReduceScatterNode final : public FsdpNode {
 public:
  ReduceScatterNode(std::int64_t number, FsdpScheduler& fsdp, const FsdpScheduler::Block& block)
      : FsdpNode(number, block->shards(), fsdp, block) {
    const Recomputation::Pause not_the_functions_work;
    for (std::size_t index = 0; index < block->shards().size(); ++index) {
      add_input_metadata(zeros_for(index));
    }
  }

  bool inputs_match_edges() const override { return true; }
  void run_with_zeros() override { reduce(variable_list(num_inputs())); }

 protected:
  variable_list apply(variable_list&& gradients) override {
    run_in_order([&] { reduce(std::move(gradients)); });
    return variable_list(num_outputs());  // Returning the shards would mean waiting for them.
  }

 private:
  at::Tensor zeros_for(std::size_t index) const {
    return at::zeros({}, block_->shards()[index].options()).expand(block_->shape(index));
  }

  bool is_last_of_its_block() const {
    return std::ranges::none_of(schedule()->remaining(), [&](const CollectiveNode* node) {
      const auto* later = dynamic_cast<const ReduceScatterNode*>(node);
      return later != nullptr && later->block_ == block_;
    });
  }

  void reduce(variable_list gradients) {
    fsdp_.reshard();
    Tensors sent;
    std::vector<std::pair<std::size_t, double>> receivers;
    Tensors complete;  // The shards to which this step adds nothing more.
    const bool is_last = fsdp_.across_replicas().shards_have_copies() && is_last_of_its_block();
    bool in_bfloat16 = false;
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      const at::Tensor& shard = block_->shards()[index];
      const auto wanted = schedule()->shard_reductions.find(id_of(shard));
      if (wanted == schedule()->shard_reductions.end()) continue;
      sent.push_back(gradients[index].defined() ? std::move(gradients[index]) : zeros_for(index));
      if (schedule()->deferred_scale != 1) sent.back() = sent.back() * schedule()->deferred_scale;
      receivers.emplace_back(index, wanted->second.scale);
      in_bfloat16 = wanted->second.in_bfloat16;
      if (is_last && wanted->second.ends_accumulation) complete.push_back(shard);
    }
    fsdp_.reduce([&] {
      const PendingReduction reduction = start_reduce_scatter(
          block_->group(), name() + "'s reduce_scatter", std::move(sent), in_bfloat16);
      return [reduction, receivers, complete, in_bfloat16, block = block_, &fsdp = fsdp_] {
        const Tensors sums = reduction();
        for (std::size_t index = 0; index < sums.size(); ++index) {
          const auto& [weight, scale] = receivers[index];
          const at::Tensor& shard = block->shards()[weight];
          const at::Tensor sum = block->sharding(weight).as_shard(sums[index]);
          if (shard.grad().defined()) {
            shard.grad().add_(sum, scale);
          } else {
            shard.mutable_grad() = scale == 1 ? sum : sum.mul_(scale);
          }
        }
        fsdp.across_replicas().start(complete, in_bfloat16);
      };
    });
  }
};

// This node is made after the block's own nodes, so it runs before them. That includes the nodes of
// an auxiliary loss that the block stores and does not return.
class UnshardNode final : public FsdpNode {
 public:
  UnshardNode(std::int64_t number, const variable_list& outputs, FsdpScheduler& fsdp,
              FsdpScheduler::Call call)
      : FsdpNode(number, outputs, fsdp, call.block), call_(std::move(call)) {}

  CollectiveNode* partner() const override {
    return static_cast<CollectiveNode*>(call_.reduce_node.get());
  }

  void run_with_zeros() override { fsdp_.unshard(call_, first_to_unshard(*schedule(), {})); }

  // The next call that the schedule will unshard, apart from those of `skipped`. Its block may be
  // null.
  static FsdpScheduler::Call first_to_unshard(const CollectiveSchedule& schedule,
                                              const std::vector<FsdpScheduler::Call>& skipped) {
    for (const CollectiveNode* node : schedule.remaining()) {
      const auto* later = dynamic_cast<const UnshardNode*>(node);
      if (later != nullptr &&
          std::ranges::count(skipped, later->block_, &FsdpScheduler::Call::block) == 0) {
        return later->call_;
      }
    }
    return {};
  }

 protected:
  variable_list apply(variable_list&& gradients) override {
    run_in_order([&] { run_with_zeros(); });
    return std::move(gradients);
  }

 private:
  FsdpScheduler::Call call_;
};

// This node is at the outputs of a recomputed function that has called blocks. The rerun happens
// here, and not on demand, because only here do all of those blocks have their weights.
class RerunNode final : public FsdpNode {
 public:
  RerunNode(std::int64_t number, const variable_list& outputs, FsdpScheduler& fsdp,
            std::vector<FsdpScheduler::Call> calls, std::weak_ptr<Recomputation> recomputation)
      : FsdpNode(number, outputs, fsdp, calls.back().block),
        calls_(std::move(calls)),
        recomputation_(std::move(recomputation)) {}

  void run_with_zeros() override {
    fsdp_.hold(calls_, UnshardNode::first_to_unshard(*schedule(), calls_));
    if (const auto recomputation = recomputation_.lock()) recomputation->rerun();
  }

 protected:
  variable_list apply(variable_list&& gradients) override {
    run_in_order([&] { run_with_zeros(); });
    return std::move(gradients);
  }

 private:
  std::vector<FsdpScheduler::Call> calls_;
  std::weak_ptr<Recomputation> recomputation_;
};

// Makes the gradients of `outputs` pass through a new node.
template <class Node, class... Arguments>
void add_node_at(const std::vector<at::Tensor*>& outputs, Arguments&&... arguments) {
  std::vector<at::Tensor*> places;
  variable_list differentiable;
  for (at::Tensor* output : outputs) {  // NOLINT(misc-const-correctness): `places` writes to it.
    if (!output->defined() || !torch::autograd::compute_requires_grad(*output)) continue;
    places.push_back(output);
    differentiable.push_back(*output);
  }
  const std::int64_t number = CollectiveNode::next_number();
  if (places.empty()) return;
  const NodePtr node =
      make_node<Node>(number, differentiable, std::forward<Arguments>(arguments)...);
  for (at::Tensor* output : places) {
    *output = output->tensor_data();  // It keeps the version, so autograd still sees later writes.
    torch::autograd::set_history(*output, node);
  }
}

std::vector<at::Tensor*> run_block(const FsdpBlock& block, const detail::Forward& forward) {
  std::vector<at::Tensor*> outputs = forward();
  block.require_unchanged();
  for (at::Tensor* output : outputs) {
    if (output->defined() && block.shares_memory_with(*output)) *output = output->clone();
  }
  return outputs;
}

}  // namespace

void FsdpScheduler::unshard_for_forward(const Call& call) {
  const Block& block = call.block;
  if (unsharded_) {
    throw Error("the forward of {} is called inside {}. Do not put one Sharded inside another.",
                block->name(), unsharded_->name());
  }
  // The last block does not prefetch the first, as that copy would outlast the optimizer's step.
  if (const Block latest = std::exchange(latest_forward_, block).lock()) {
    latest->successor = block->number() > latest->number() ? block : nullptr;
  }
  const Block next = block->successor.lock();
  unshard(call, {.block = next, .precision = next ? next->precision_now() : at::kFloat});
}

void FsdpScheduler::unshard(const Call& call, const Call& next) {
  const Block& block = call.block;
  reshard();
  if (std::erase(held_, block) > 0) {
    unsharded_ = block;
    return;
  }
  if (prefetch_ && (prefetch_->block != block || prefetch_->precision != call.precision ||
                    prefetch_->revision != block->revision())) {
    cancel_prefetch();
  }
  unsharded_ = block;
  block->unshard(prefetch_ ? prefetch_->all_gather : block->start_all_gather(call.precision),
                 call.reduce_node, call.precision);
  prefetch_.reset();
  if (!next.block) return;
  prefetch_ = {next.block, next.precision, next.block->revision(),
               next.block->start_all_gather(next.precision)};
}

void FsdpScheduler::reshard() {
  if (const Block block = std::exchange(unsharded_, nullptr)) block->reshard();
}

void FsdpScheduler::hold(const std::vector<Call>& calls, const Call& next) {
  release_held();
  std::vector<Call> distinct;  // In the order of backward, as the last one may be prefetched.
  for (const Call& call : calls | std::views::reverse) {
    if (std::ranges::count(distinct, call.block, &Call::block) == 0) distinct.push_back(call);
  }
  for (auto call = distinct.begin(); call != distinct.end(); ++call) {
    unshard(*call, call + 1 != distinct.end() ? call[1] : next);
    held_.push_back(std::exchange(unsharded_, nullptr));
  }
}

void FsdpScheduler::release_held() {
  for (const Block& block : std::exchange(held_, {})) block->reshard();
}

void FsdpScheduler::reduce(const std::function<std::function<void()>()>& start) {
  finish_reduction();
  reduction_ = start();
}

void FsdpScheduler::finish_backward() {
  reshard();
  release_held();
  cancel_prefetch();
  finish_reduction();
  latest_forward_.reset();
}

void FsdpScheduler::cancel_prefetch() {
  if (const auto prefetch = std::exchange(prefetch_, std::nullopt)) prefetch->all_gather({});
}

void FsdpScheduler::finish_reduction() {
  if (const auto finish = std::exchange(reduction_, nullptr)) finish();
}

void FsdpScheduler::note_call_in_recomputation(const Call& call) {
  Recomputation* recomputation = Recomputation::current();
  if (recomputation == nullptr) return;
  if (!recomputation->on_outputs) calls_in_recomputation_.clear();
  calls_in_recomputation_.push_back(call);
  recomputation->on_outputs = [this, weak = recomputation->weak_from_this()](const auto& outputs) {
    add_node_at<RerunNode>(outputs, *this, std::exchange(calls_in_recomputation_, {}), weak);
  };
}

void FsdpScheduler::run_forward(const Block& block, const detail::Forward& forward) {
  if (Recomputation::is_rerunning()) {
    if (std::ranges::count(held_, block) == 0) {
      throw Error(
          "backward runs {} again for ddplaunch::recompute, and its weights are not there. Let the "
          "function return all that the loss uses, and capture local variables by value.",
          block->name());
    }
    run_block(*block, forward);
    return;
  }
  const std::int64_t first_number = CollectiveNode::next_number();
  Call call{.block = block, .precision = block->precision_now()};
  if (torch::autograd::compute_requires_grad(block->shards())) {
    call.reduce_node = make_node<ReduceScatterNode>(first_number, *this, block);
  }
  note_call_in_recomputation(call);
  {
    const Recomputation::Pause not_the_functions_work;
    const Recording::Untraced nor_the_steps;
    unshard_for_forward(call);
  }
  const auto at_exit = c10::make_scope_exit([&] { reshard(); });
  add_node_at<UnshardNode>(run_block(*block, forward), *this, call);
}

}  // namespace ddplaunch
