#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/options.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "worker/graph/model.h"
#include "worker/libtorch_compat.h"
#include "worker/sharding/division.h"

namespace ddplaunch {

// One parameter of a replica, and the state of its gradient.
//
// After a reduction .grad() is equal on all ranks. A backward that does not sync sets that aside
// and leaves this rank's own "share" in its place, until the next reduction joins the two. Of a
// divided parameter, a reduction leaves only this rank's piece, and a shard's share is a piece too.
class Parameter {
 public:
  Parameter(const NamedTensor& named, const std::string& model_name, const Group& group,
            Split split);

  const at::Tensor& tensor() const { return tensor_; }
  const std::string& name() const { return name_; }
  const std::string& full_name() const { return hook_->full_name; }
  bool has_sparse_gradient() const { return hook_->keep_sparse; }
  // Null if every rank holds all of its gradient.
  const Division* division() const { return division_; }
  bool is_shard() const { return hook_->is_shard; }

  // Throws if the tensor's memory or autograd node has been replaced, which would end reduction
  // without a word. Starts to follow a tensor that has been unfrozen, or that its RNN has moved.
  void follow();

  // Set, gradients that arrive are multiplied by it. Unset, they come from a plain backward().
  void expect_gradients(std::optional<double> scale) { hook_->scale = scale; }

  // Around a backward that does not sync, and that reaches this parameter.
  void begin_share();
  void end_share();
  bool holds_share() const { return share_version_.has_value(); }
  // Notices a zero_grad() that has thrown the share away, and says whether there was one.
  bool drop_share_if_cleared();

  // Makes .grad() this rank's term of the sum: its share times `scale`, and on rank 0 the gradient
  // from before. Counting that once, and not 1/N on each rank, keeps it exact.
  void prepare_term(double scale, bool is_main);
  // After the sum.
  void complete_term();
  bool had_reduced_gradient() const { return had_reduced_gradient_; }

 private:
  // Shared with the hook, which a graph that outlives us could still call.
  struct HookState {
    std::string full_name;
    bool keep_sparse = false;
    bool is_shard = false;
    std::optional<double> scale;
  };
  class ArrivalHook;

  at::Tensor tensor_;
  std::string name_;
  std::shared_ptr<HookState> hook_;
  const Division* division_;
  NodePtr accumulator_;  // Null until the tensor is trainable. Holding it keeps it the same one.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  std::vector<std::int64_t> strides_;
  at::TensorOptions options_;

  at::Tensor set_aside_;
  bool had_reduced_gradient_ = false;
  std::optional<std::int64_t> share_version_;
};

}  // namespace ddplaunch
