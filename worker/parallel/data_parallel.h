#pragma once

#include <ddplaunch/options.h>

#include <array>
#include <deque>
#include <functional>
#include <optional>

#include "worker/fsdp/scheduler.h"
#include "worker/parallel/random_streams.h"
#include "worker/parallel/replica.h"

namespace ddplaunch {

// Requests to save or to stop. They are summed in each backward's handshake, so that ctx.step
// usually needs no collective of its own.
struct ControlFlags {
  using Values = std::array<std::int64_t, 4>;

  std::function<Values()> read;  // Set on all ranks or on none.
  std::optional<Values> totals;  // From the latest handshake.
};

// Owns the replicas, and carries out the plan of each backward.
class DataParallel {
 public:
  using OnBackward = std::function<void(const at::Tensor& loss, std::int64_t weight)>;

  DataParallel(World& world, ParameterRegistry& registry, RandomStreams& random,
               ControlFlags& control, OnBackward on_backward)
      : world_(world),
        registry_(registry),
        random_(random),
        control_(control),
        on_backward_(std::move(on_backward)) {}

  // As Context's functions of the same names.
  Replica& replicate(Model model, const ReplicaOptions& options);
  void backward(const at::Tensor& loss, const BackwardOptions& options, double loss_scale = 1);

  // Collective.
  FsdpScheduler::Block shard(torch::nn::Module& block);
  FsdpScheduler& fsdp() { return fsdp_; }

  const ProcessGroup& group() const { return world_.group(); }
  ParameterRegistry& registry() const { return registry_; }
  const std::deque<Replica>& replicas() const { return replicas_; }

 private:
  struct Call;

  void require_not_replicated(const Model& model) const;
  void describe_replicas(Tensors leaves, Call& call);
  std::vector<std::int64_t> handshake(const Call& call);
  void begin_replicas(Call& call);
  void begin_parameters(Replica& replica, const ReplicaPlan& plan, Call& call) const;
  void run_autograd(Call& call);
  void end_replicas(const Call& call);

  World& world_;
  ParameterRegistry& registry_;
  RandomStreams& random_;
  ControlFlags& control_;
  OnBackward on_backward_;
  BucketQueue queue_;
  std::deque<Replica> replicas_;
  FsdpScheduler fsdp_;
  bool was_interrupted_ = false;
};

// Collective. The joint L2 norm, equal on all ranks. Errors name the call by `caller`.
double gradient_norm(const ProcessGroup& group, ParameterRegistry& registry,
                     const Tensors& parameters, const char* caller);

// As Context::clip_grad_norm.
double clip_grad_norm(const ProcessGroup& group, ParameterRegistry& registry,
                      const Tensors& parameters, double max);

}  // namespace ddplaunch
