#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/options.h>

#include <cstddef>
#include <deque>
#include <unordered_map>
#include <vector>

#include "worker/parallel/backward_pass.h"
#include "worker/parallel/bucket_queue.h"
#include "worker/parallel/random_streams.h"
#include "worker/parallel/replica.h"
#include "worker/parallel/rider.h"
#include "worker/sharding/block_traffic.h"

namespace ddplaunch {

// Owns the replicas, and runs each backward across those that it concerns.
class DataParallel {
 public:
  DataParallel(Group& group, RandomStreams& random) : group_(group), random_(random) {}

  // As Context's functions of the same names.
  Replica& replicate(Model model, const ReplicaOptions& options);
  void backward(const at::Tensor& loss, const BackwardOptions& options, double loss_scale);

  void require_not_replicated(const Model& model) const;
  const std::deque<Replica>& replicas() const { return replicas_; }
  Rider& rider() { return rider_; }
  BlockTraffic& block_traffic() { return block_traffic_; }

 private:
  struct Owner {
    std::size_t replica;
    std::size_t parameter;
  };

  void survey(std::vector<at::Tensor> leaves, BackwardPass& pass);
  std::vector<std::int64_t> vote(BackwardPass& pass);
  void accumulate(BackwardPass& pass);
  void reduce(BackwardPass& pass);

  Group& group_;
  RandomStreams& random_;
  BucketQueue queue_;
  std::deque<Replica> replicas_;
  std::unordered_map<const c10::TensorImpl*, Owner> owners_;
  Rider rider_;
  BlockTraffic block_traffic_;
  bool interrupted_ = false;
};

}  // namespace ddplaunch
