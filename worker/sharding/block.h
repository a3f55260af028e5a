#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "worker/comm/pieces.h"
#include "worker/libtorch_compat.h"
#include "worker/sharding/mark.h"

namespace ddplaunch {

// The weights of one sharded block. The tensors that the block's code holds stay the same ones, but
// have memory only while it is open. A graph's views of them lose and regain it with them.
class BlockWeights {
 public:
  // Collective. Keeps this rank's piece of rank 0's weights, and frees the rest.
  BlockWeights(const torch::nn::Module& block, const Group& group, std::int64_t number);

  const Group& group() const { return group_; }
  std::int64_t number() const { return number_; }
  const std::string& name() const { return name_; }
  const std::vector<at::Tensor>& shards() const { return shards_; }
  const at::Tensor& shard_for(const at::Tensor& weight) const;
  at::IntArrayRef shape(std::size_t index) const { return weights_[index].tensor.sizes(); }

  // Changes when a shard may have.
  std::int64_t stamp();
  // Collective.
  Gathering start_gathering();
  // Input i of `gradients_go_to`, which may be null, stands for weight i if that is trainable.
  void open(const Gathering& gathering, const NodePtr& gradients_go_to);
  // Throws if the block has written to a weight, which is about to be lost.
  void require_unchanged() const;
  bool shares_memory_with(const at::Tensor& tensor) const;
  void close();

  // The block whose forward came next, the last time.
  std::weak_ptr<BlockWeights> successor;

 private:
  struct Weight {
    at::Tensor tensor;
    c10::intrusive_ptr<Mark> mark;
    at::Tensor present{};  // What `tensor` is made to be, when open and when closed.
    at::Tensor absent{};
    std::int64_t moves = 0;
  };

  void follow_shard(std::size_t index);
  std::int64_t version(std::size_t index) const;

  const Group& group_;
  std::int64_t number_;
  std::string name_;
  std::vector<Weight> weights_;
  std::vector<at::Tensor> shards_;
};

}  // namespace ddplaunch
