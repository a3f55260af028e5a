#pragma once

#include <vector>

#include "worker/comm/process_group.h"
#include "worker/model/parameter_registry.h"
#include "worker/optim/step.h"

namespace ddplaunch {

// While this lives, each of an optimizer's ZeRO parameters that has a gradient is its shard. So any
// update changes only that, and keeps state for only that.
class ZeroShards {
 public:
  ZeroShards(const torch::optim::Optimizer& optimizer, const StateTensors& state_tensors);
  ZeroShards(const ZeroShards&) = delete;
  ZeroShards& operator=(const ZeroShards&) = delete;
  ~ZeroShards();

  // Collective. Updates the parameters bucket by bucket, and all-gathers each bucket while the next
  // is updated. `update` gets a test for its bucket, and returns the calls that it has left to run.
  // The last bucket has all parameters that are not ZeRO's.
  using IsInBucket = std::function<bool(const at::Tensor&)>;
  void update_and_gather(const std::function<FusedCalls(const IsInBucket&)>& update) const;

 private:
  struct Shard {
    at::Tensor parameter;
    ShardSpec* sharding;
    at::Tensor full;
    at::Tensor row_major;  // A copy of `full`, if that has other strides.
    at::Tensor values;     // A view of `row_major`.
  };

  using Bucket = std::vector<const Shard*>;

  std::vector<Bucket> buckets() const;
  // Returns the function that finishes the all-gather.
  static std::function<void()> start_gather(const Bucket& bucket);
  static void update_and_gather_in_chunks(const Bucket& bucket, const FusedCalls& calls);

  std::vector<Shard> shards_;
};

}  // namespace ddplaunch
