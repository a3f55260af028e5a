#pragma once

#include <ddplaunch/options.h>

#include <deque>
#include <functional>
#include <mutex>
#include <utility>
#include <vector>

#include "worker/comm/tensor_groups.h"
#include "worker/fsdp/cross_replica_reducer.h"

namespace ddplaunch {

// Starts each bucket's collective as early as possible, in an order that is equal on all ranks. Two
// reducers fill their buckets in the order of each rank's own graph. Without this queue, the ranks
// could add up different buckets of one size and see no error.
//
// Each bucket also has a place among the collective nodes: it starts after that many have run.
class BucketQueue {
 public:
  // Before a backward. The buckets will start in the order of these calls, which number them.
  void clear();
  std::size_t expect(std::size_t place);

  // During it, from any of autograd's threads. Calls of `start` never overlap.
  void submit(std::size_t bucket, std::function<void()> start);
  // Call these before and after each collective node.
  void require_none_is_late();
  void count_node();

  bool all_have_started() const { return started_ == buckets_.size(); }

 private:
  struct Bucket {
    std::size_t place;
    std::function<void()> start{};
  };

  void start_those_due();

  std::mutex mutex_;
  std::vector<Bucket> buckets_;
  std::size_t started_ = 0;
  std::size_t nodes_run_ = 0;
};

// Sums dense gradients over the ranks, bucket by bucket, while backward goes on. With DDP it leaves
// each full sum in .grad(). With ZeRO it leaves this rank's shard of the sum, and frees the rest.
// A gradient is summed over the ranks that hold the same values of its parameter.
class Reducer {
 public:
  // The buckets follow the order of `parameters`, which is best the order of their gradients.
  Reducer(Tensors parameters, const ReplicaOptions& options, ParameterRegistry& registry,
          BucketQueue& queue, CrossReplicaReducer& across_replicas);
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  ~Reducer();

  const Tensors& parameters() const { return parameters_; }

  // Before a backward that syncs. Every parameter must then be marked ready once. `place_of` gives
  // the number of collective nodes that run before that.
  void begin(const std::function<std::size_t(const at::Tensor&)>& place_of);
  // The parameter's .grad() now holds this rank's term of the sum. Autograd's hooks call this.
  void mark_ready(std::size_t parameter);
  // After that backward. On a GPU this makes the current stream wait, and does not block the host.
  // With ZeRO, the CrossReplicaReducer must be finished next.
  void finish();

 private:
  struct Bucket {
    std::vector<std::size_t> parameters;
    const ProcessGroup* group;
    std::size_t missing = 0;
    std::size_t number_in_queue = 0;
  };

  void add_buckets(const Indices& alike, const Layout& layout, const Tensors& of_first_rank,
                   std::size_t max_bytes);
  void start(const Bucket& bucket);
  void finish_oldest();

  Tensors parameters_;
  BucketQueue& queue_;
  CrossReplicaReducer& across_replicas_;
  bool in_bfloat16_;
  bool shards_gradients_;
  std::vector<Bucket> buckets_;
  std::vector<std::size_t> bucket_of_;
  std::vector<std::function<void()>> hook_removers_;

  std::mutex mutex_;
  std::vector<bool> is_ready_;  // Empty outside of a backward that syncs.
  std::deque<std::pair<const Bucket*, PendingReduction>> in_flight_;
};

// Collective. Sums an embedding's gradient over the ranks, and sends only the rows in use. The sum
// is sparse, unless the gradient is dense on some rank. An undefined gradient counts as zeros.
void reduce_sparse_gradient(const ProcessGroup& group, const at::Tensor& parameter);

}  // namespace ddplaunch
