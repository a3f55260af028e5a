#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "worker/compat/autograd.h"
#include "worker/model/parameter_registry.h"

namespace ddplaunch {

// The weights of one Sharded block. The block's code always holds the same tensors, but they have
// memory only between unshard() and reshard(). The views that a graph has saved follow them.
class FsdpBlock {
 public:
  // Collective. Keeps this rank's shard of rank 0's weights, and frees the rest.
  FsdpBlock(const torch::nn::Module& block, const DeviceMesh& mesh, ParameterRegistry& registry,
            std::int64_t number);

  const ProcessGroup& group() const { return group_; }
  std::int64_t number() const { return number_; }
  const std::string& name() const { return name_; }
  const Tensors& shards() const { return shards_; }
  const at::Tensor& shard_for(const at::Tensor& weight) const;
  const ShardSpec& sharding(std::size_t index) const { return *weights_[index].sharding; }
  at::IntArrayRef shape(std::size_t index) const { return weights_[index].tensor.sizes(); }

  // Changes whenever a shard may have changed.
  std::int64_t revision();
  // What to gather its matrices in: autocast's dtype if that is wanted now, or else float.
  at::ScalarType precision_now() const;
  // Collective.
  PendingAllGather start_all_gather(at::ScalarType precision);
  // The gradient of trainable weight i goes to input i of `reduce_node`, which may be null.
  void unshard(const PendingAllGather& all_gather, const NodePtr& reduce_node,
               at::ScalarType precision);
  // Throws if the block has written to a weight, because reshard() would lose the change.
  void require_unchanged() const;
  bool shares_memory_with(const at::Tensor& tensor) const;
  void reshard();

  // The block whose forward followed this one's the last time.
  std::weak_ptr<FsdpBlock> successor;

 private:
  // A weight's tensor gets the data of one of these two, which share their memory.
  struct Full {
    at::Tensor unsharded;
    at::Tensor freed;
  };
  struct Weight {
    at::Tensor tensor;
    c10::intrusive_ptr<ShardGuard> guard;
    const ShardSpec* sharding = nullptr;
    std::map<at::ScalarType, Full> by_dtype{};
    at::TensorOptions of_shard{};
    std::int64_t moves = 0;
  };

  at::ScalarType dtype_for(std::size_t index, at::ScalarType precision) const;
  const Full& full_in(std::size_t index, at::ScalarType dtype);
  void follow_shard(std::size_t index);
  std::int64_t version(std::size_t index) const;

  const ProcessGroup& group_;
  std::int64_t number_;
  std::string name_;
  std::vector<Weight> weights_;
  Tensors shards_;
};

// Warns once in a job.
void warn_of_hook(const ProcessGroup& group, const std::string& parameter);

}  // namespace ddplaunch
