#pragma once

#include <ddplaunch/options.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "worker/compat/autograd.h"
#include "worker/model/parameter_registry.h"

namespace ddplaunch {

// One parameter of a replica, and the state of its gradient.
//
// After a reduction, .grad() is equal on all ranks. A backward with .sync = false puts that
// gradient aside, and accumulates this rank's local gradient in .grad(). The next reduction adds
// the two. With ZeRO, .grad() is a shard after a reduction. With FSDP it is always a shard.
class Parameter {
 public:
  Parameter(const NamedTensor& named, const std::string& model_name, const ReplicaOptions& options,
            const ProcessGroup& shard_group, ParameterRegistry& registry);

  const at::Tensor& tensor() const { return tensor_; }
  const std::string& full_name() const { return hook_->full_name; }
  bool has_sparse_gradient() const { return hook_->keep_sparse; }
  // Null if every rank holds the full gradient.
  const ShardSpec* sharding() const { return sharding_; }
  const Layout& layout() const { return layout_; }
  bool is_fsdp() const { return hook_->is_fsdp; }

  // Throws if the tensor's memory or autograd node has been replaced, which would silently end its
  // reduction. Also hooks a tensor that has been unfrozen, and accepts one that its RNN has moved.
  void follow_tensor();

  // What one ctx.backward gives this parameter.
  struct Expected {
    double scale;       // For the gradient.
    bool has_gradient;  // Any other gradient comes from a backward inside that backward.
    bool is_zeros;      // Whatever the trainer's hooks make of it.
  };
  // While nothing is expected, a new gradient must have come from a plain loss.backward().
  void expect(std::optional<Expected> expected) { hook_->expected = expected; }
  bool still_expects_gradient() const {
    return hook_->expected && hook_->expected->has_gradient && !is_fsdp();
  }

  // Whether the trainer or a graph still holds the tensor. The Parameter's owners hold
  // `references`.
  bool is_held_elsewhere(std::size_t references, std::size_t references_to_accumulator) const;

  // Call these around a backward with .sync = false that reaches this parameter.
  void begin_accumulation();
  void end_accumulation();
  bool has_local_gradient() const { return local_version_.has_value(); }
  // Returns true if zero_grad() has discarded the local gradient, and then forgets that gradient.
  bool drop_local_gradient_if_cleared();

  // Makes .grad() the local gradient. end_reduction adds the gradient of earlier reductions.
  void begin_reduction();
  // Instead, rank 0 adds that to its term now. Adding it once, and not 1/N on each rank, is exact.
  void reduce_earlier_gradient_too(bool is_main);
  // A parameter that no rank has used keeps having no gradient, as in one process.
  void end_reduction(bool is_used);

 private:
  // The hook shares this, because a graph that outlives the Parameter could still call the hook.
  struct HookState {
    std::string full_name;
    bool keep_sparse = false;
    bool is_fsdp = false;
    std::optional<Expected> expected;
  };
  class GradientHook;

  at::Tensor tensor_;
  std::string name_;
  UnreducedGradients* unreduced_;
  std::shared_ptr<HookState> hook_;
  Layout layout_;  // Of the values.
  const ShardSpec* sharding_;
  NodePtr accumulator_;  // Null until the tensor is trainable. Autograd reuses it while we hold it.
  WeakStorage storage_;
  std::vector<std::int64_t> strides_;
  at::TensorOptions options_;
  at::Tensor reduced_earlier_;
  bool had_reduced_gradient_ = false;
  std::optional<std::int64_t> local_version_;
};

}  // namespace ddplaunch
