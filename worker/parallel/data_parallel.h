#pragma once

#include <ddplaunch/options.h>

#include <array>
#include <deque>
#include <functional>
#include <optional>

#include "worker/autograd/gradient_hooks.h"
#include "worker/fsdp/scheduler.h"
#include "worker/parallel/finite_check.h"
#include "worker/parallel/random_streams.h"
#include "worker/parallel/replica.h"
#include "worker/parallel/step_skipper.h"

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
  using OnBackward = std::function<void(const at::Tensor& loss, double weight)>;

  DataParallel(World& world, ParameterRegistry& registry, RandomStreams& random,
               ControlFlags& control, OnBackward on_backward)
      : world_(world),
        registry_(registry),
        random_(random),
        control_(control),
        on_backward_(std::move(on_backward)) {}

  // As Context's functions of the same names.
  Replica& replicate(Model model, const ReplicaOptions& options);
  void backward(const at::Tensor& loss, const BackwardOptions& options,
                std::optional<double> loss_scale = std::nullopt);
  // Collective. Call it when the optimizer has taken this step.
  void on_step(std::int64_t step);

  // Collective.
  FsdpScheduler::Block shard(torch::nn::Module& block);
  FsdpScheduler& fsdp() { return fsdp_; }

  const ProcessGroup& group() const { return world_.group(); }
  ParameterRegistry& registry() const { return registry_; }
  const std::vector<Replica*>& replicas() const { return replicas_; }
  FiniteCheck& finite_check() { return finite_check_; }

 private:
  struct Call;

  void require_not_replicated(const Model& model) const;
  void register_replicas();
  void release_unused_replicas();
  void describe_replicas(Tensors leaves, Call& call);
  std::vector<std::int64_t> handshake(const Call& call);
  void begin_replicas(Call& call);
  void begin_parameters(Replica& replica, const ReplicaState& state, const ReplicaPlan& plan,
                        Call& call) const;
  void hook_other_leaves(const Call& call, TemporaryHooks& hooks);
  void run_autograd(Call& call);
  void end_replicas(const Call& call);

  World& world_;
  ParameterRegistry& registry_;
  RandomStreams& random_;
  ControlFlags& control_;
  OnBackward on_backward_;
  BucketQueue queue_;
  std::deque<Replica> all_replicas_;
  std::vector<Replica*> replicas_;  // Those that have not been released.
  bool has_new_replica_ = false;
  FsdpScheduler fsdp_;
  FiniteCheck finite_check_{group(), replicas_};
  StepSkipper skipper_{group(), registry_};
  bool was_interrupted_ = false;
};

}  // namespace ddplaunch
