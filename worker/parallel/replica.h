#pragma once

#include <ddplaunch/options.h>

#include <memory>
#include <optional>
#include <vector>

#include "worker/comm/world.h"
#include "worker/parallel/backward_plan.h"
#include "worker/parallel/buffer_sync.h"
#include "worker/parallel/parameter.h"
#include "worker/parallel/reducer.h"

namespace ddplaunch {

// One module that is kept equal on all ranks.
class Replica {
 public:
  // Collective. Checks the model against rank 0's, moves it and copies rank 0's values.
  Replica(Model model, const ReplicaOptions& options, World& world, ParameterRegistry& registry);
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;

  const ReplicaOptions& options() const { return options_; }
  const std::vector<Parameter>& parameters() const { return parameters_; }
  std::vector<Parameter>& parameters() { return parameters_; }
  bool has_local_gradients() const;

  // Finds out what the trainer has done since the last backward. Throws if that was harmful.
  void inspect();
  // Fills in everything that does not depend on the loss or on the call's options.
  void describe(ReplicaState& state) const;

  // Collective. Builds the reducer at the first reduction, and again after a freeze or an unfreeze.
  void prepare_reducer(const at::Tensor& loss, bool trainable_set_has_changed, BucketQueue& queue,
                       CrossReplicaReducer& across_replicas);
  // Whether the ranks must compare something before the next reduction.
  bool needs_handshake() const;
  bool has_buckets() const { return has_buckets_; }
  // Null before that, and if no gradient goes into a bucket.
  Reducer* reducer() const { return reducer_.get(); }

  std::vector<NamedTensor> buffers() const { return model_.buffers(); }
  std::uint64_t training_modes() const { return model_.training_modes(); }
  BufferSync& buffer_sync() { return buffer_sync_; }

  // Destroys the module if only this replica owns it, and the replica has lived through a step.
  void drop_abandoned_module();
  // Whether the trainer can still reach any of the parameters.
  bool is_in_use() const;
  // Frees the parameters. Only this object's address stays valid, for BackwardOptions::only.
  void release();

  AccumulatedWeight accumulated;
  // What the weights on the device add to accumulated.sum and to its sum of extra terms.
  at::Tensor weight_beyond_nominal;
  std::int64_t revision_of_loss_scale = 0;  // Of a scale on the device that local gradients have.
  bool has_seen_a_step = false;

 private:
  std::vector<bool> trainable_now() const;
  std::vector<c10::Device> devices_in_use() const;
  void require_no_tie_to_a_block() const;
  void require_same_model_as_main(bool with_buffers) const;

  Model model_;
  ReplicaOptions options_;
  const ProcessGroup& group_;
  ParameterRegistry& registry_;
  std::vector<Parameter> parameters_;
  std::vector<bool> trainable_;  // As it was when reducer_ was built.
  bool has_buckets_ = false;
  std::unique_ptr<Reducer> reducer_;
  BufferSync buffer_sync_{group_, model_};
};

}  // namespace ddplaunch
