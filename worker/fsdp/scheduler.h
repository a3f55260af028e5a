#pragma once

#include <ddplaunch/detail/outputs.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "worker/fsdp/block.h"
#include "worker/fsdp/cross_replica_reducer.h"

namespace ddplaunch {

// Decides when FSDP blocks communicate. At most one block is unsharded, one is being prefetched,
// and one has its gradients in a reduce-scatter. All ranks make the same calls.
//
// In backward, the blocks that one function of ddplaunch::recompute calls are all unsharded for its
// rerun. Each is then held until its own backward, so it needs no more all-gathers than usual.
class FsdpScheduler {
 public:
  using Block = std::shared_ptr<FsdpBlock>;

  // One forward of a block.
  struct Call {
    Block block;
    NodePtr reduce_node{};
    at::ScalarType precision = at::kFloat;  // As FsdpBlock::precision_now() was.
  };

  explicit FsdpScheduler(CrossReplicaReducer& across_replicas)
      : across_replicas_(across_replicas) {}

  CrossReplicaReducer& across_replicas() const { return across_replicas_; }
  std::int64_t next_block_number() { return blocks_++; }

  // Collective. Runs `forward` with the block unsharded. `forward` returns pointers to its outputs.
  // The graph gets a node that unshards the block again, and a node that reduces its gradients.
  void run_forward(const Block& block, const detail::Forward& forward);

  // Reshards the current block, unshards that of `call`, and starts to prefetch that of `next`
  // unless it is null.
  void unshard(const Call& call, const Call& next);
  void reshard();
  // Unshards the blocks of these calls, and holds each until unshard() is called for it.
  void hold(const std::vector<Call>& calls, const Call& next);

  // Finishes the last reduction, and then starts one. `start` returns a function that finishes it.
  void reduce(const std::function<std::function<void()>()>& start);

  // Call it after a backward. It leaves no block unsharded and no collective running.
  void finish_backward();

 private:
  struct Prefetch {
    Block block;
    at::ScalarType precision;
    std::int64_t revision;
    PendingAllGather all_gather;
  };

  void unshard_for_forward(const Call& call);
  void note_call_in_recomputation(const Call& call);
  void release_held();
  void cancel_prefetch();
  void finish_reduction();

  CrossReplicaReducer& across_replicas_;
  std::int64_t blocks_ = 0;
  Block unsharded_;
  std::vector<Block> held_;
  std::vector<Call> calls_in_recomputation_;
  std::optional<Prefetch> prefetch_;
  std::weak_ptr<FsdpBlock> latest_forward_;
  std::function<void()> reduction_;
};

}  // namespace ddplaunch
