#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "worker/fsdp/block.h"

namespace ddplaunch {

// Decides when FSDP blocks communicate. At most one block is unsharded, one is being prefetched,
// and one has its gradients in a reduce-scatter. All ranks make the same calls.
class FsdpScheduler {
 public:
  using Block = std::shared_ptr<FsdpBlock>;

  std::int64_t next_block_number() { return blocks_++; }

  // Collective. Runs `forward` with the block unsharded. `forward` returns pointers to its outputs.
  // The graph gets a node that unshards the block again, and a node that reduces its gradients.
  void run_forward(const Block& block, const std::function<std::vector<at::Tensor*>()>& forward);

  // Reshards the current block, unshards `block`, and starts to prefetch `next` unless it is null.
  void unshard(const Block& block, const NodePtr& reduce_node, const Block& next);
  void reshard();

  // Finishes the last reduction, and then starts one. `start` returns a function that finishes it.
  void reduce(const std::function<std::function<void()>()>& start);

  // Call it after a backward. It leaves no block unsharded and no collective running.
  void finish_backward();

 private:
  struct Prefetch {
    Block block;
    std::int64_t revision;
    PendingAllGather all_gather;
  };

  void unshard_for_forward(const Block& block, const NodePtr& reduce_node);
  void cancel_prefetch();
  void finish_reduction();

  std::int64_t blocks_ = 0;
  Block unsharded_;
  std::optional<Prefetch> prefetch_;
  std::weak_ptr<FsdpBlock> latest_forward_;
  std::function<void()> reduction_;
};

}  // namespace ddplaunch
