#pragma once

#include <ddplaunch/options.h>

#include <deque>
#include <functional>

#include "worker/fsdp/scheduler.h"
#include "worker/parallel/finite_check.h"
#include "worker/parallel/handshake.h"
#include "worker/parallel/loss_scale.h"
#include "worker/parallel/replica.h"
#include "worker/parallel/static_graph.h"
#include "worker/parallel/step_skipper.h"
#include "worker/tensor_parallel/input_check.h"

namespace ddplaunch {

// Owns the replicas, and all that lasts from one backward to the next.
class DataParallel {
 public:
  // A weight that is on the device is given as 1.
  using OnBackward = std::function<void(const at::Tensor& loss, double weight)>;

  DataParallel(World& world, ParameterRegistry& registry, RandomStreams& random,
               ControlFlags& control, OnBackward on_backward)
      : world_(world),
        registry_(registry),
        on_backward_(std::move(on_backward)),
        handshake_(world, random, control, finite_check_) {}

  // As Context's functions of the same names. The second is defined in backward.cpp.
  Replica& replicate(Model model, const ReplicaOptions& options);
  void backward(const at::Tensor& loss, const BackwardOptions& options,
                const detail::LossScale* loss_scale = nullptr);
  // Collective. Call it when the optimizer has taken this step.
  void on_step(std::int64_t step);
  // Collective. A handshake outside of a backward, which returns the sums of `counts`.
  std::vector<std::int64_t> agree(std::vector<std::int64_t> counts, const char* caller);

  // Collective.
  FsdpScheduler::Block shard(torch::nn::Module& block);
  FsdpScheduler& fsdp() { return fsdp_; }

  const ProcessGroup& group() const { return world_.group(); }
  ParameterRegistry& registry() const { return registry_; }
  const std::vector<Replica*>& replicas() const { return replicas_; }
  FiniteCheck& finite_check() { return finite_check_; }

 private:
  class Backward;

  void require_not_replicated(const Model& model) const;
  void register_replicas();
  void release_unused_replicas();

  World& world_;
  ParameterRegistry& registry_;
  OnBackward on_backward_;
  BucketQueue queue_;
  CrossReplicaReducer across_replicas_{world_.mesh(), registry_};
  std::deque<Replica> all_replicas_;
  std::vector<Replica*> replicas_;  // Those that have not been released.
  bool has_new_replica_ = false;
  FsdpScheduler fsdp_{across_replicas_};
  FiniteCheck finite_check_{group(), replicas_};
  StepSkipper skipper_{group(), registry_};
  Handshake handshake_;
  StaticGraph static_graph_;
  InputCheck loss_check_;
  bool was_interrupted_ = false;
};

}  // namespace ddplaunch
