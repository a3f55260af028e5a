#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "worker/comm/process_group.h"
#include "worker/comm/shard_range.h"
#include "worker/model/model.h"
#include "worker/model/shard_guard.h"
#include "worker/model/unreduced_gradients.h"

namespace ddplaunch {

// How a parameter is sharded over a group. A rank holds one shard of its gradient and of its
// optimizer state. With ZeRO the parameter itself is full, and with FSDP it is a shard too.
struct ShardSpec {
  const ProcessGroup& group;
  bool is_fsdp;
  std::vector<std::int64_t> shape;  // Of the full parameter.
  ShardRange range;
  c10::intrusive_ptr<ShardGuard> gradient_guard;
  // For the drift check, which cannot compare shards but can compare their learning rates.
  double latest_rate = 0;
  bool gathers_16_bit = false;
  // The parameter's version, if an optimizer has seen that this rank's shard is finite at it.
  std::optional<std::int64_t> finite_at_version{};

  // An FSDP shard has as many dimensions as its parameter, as in [count, 1, 1]. So the usual rule
  // that only matrices get weight decay holds for shards too.
  std::vector<std::int64_t> shard_shape() const;
  // Gives this rank's values, in a row, that shape. The result is no view.
  at::Tensor as_shard(const at::Tensor& flat) const;
  const std::string& name() const { return gradient_guard->name; }
  // This rank's guarded shard. `gradient` is a full one if the trainer has assigned it.
  at::Tensor shard_of_gradient(const at::Tensor& gradient) const;
};

// All that the runtime knows about the trainer's tensors.
class ParameterRegistry {
 public:
  // Where a replicated parameter is.
  struct Place {
    std::size_t replica;
    std::size_t parameter;
    bool is_checked_for_drift;
  };
  struct ReplicaBuffers {
    std::function<std::vector<NamedTensor>()> list;
    bool are_local;
  };

  ParameterRegistry() = default;
  ParameterRegistry(const ParameterRegistry&) = delete;
  ParameterRegistry& operator=(const ParameterRegistry&) = delete;
  ~ParameterRegistry();

  // Optimizers and weight files get no Context, so they use the registry that was last activated.
  // Outside a job, that is an empty one.
  void activate();
  static ParameterRegistry& active();

  void add_replicated(const at::Tensor& parameter, Place place);
  void remove_destroyed_tensors();
  std::optional<Place> place_of(const at::Tensor& tensor) const;

  // Whether a parameter has been trainable in any reduction. It may be frozen by now.
  void mark_as_trained(const at::Tensor& parameter);
  bool was_trained(const at::Tensor& parameter) const;

  ShardSpec& add_sharded(const at::Tensor& parameter, const ProcessGroup& group, bool is_fsdp,
                         at::IntArrayRef shape, const std::string& name);
  // Both return null for any other tensor.
  ShardSpec* sharding_of(const at::Tensor& tensor);
  const ShardSpec* fsdp_sharding_of(const at::Tensor& tensor);

  UnreducedGradients unreduced;
  std::unordered_map<const Replica*, ReplicaBuffers> buffers;

 private:
  struct Record {
    WeakTensor tensor;
    std::optional<Place> place{};
    std::optional<ShardSpec> sharding{};
    bool was_trained = false;
  };

  Record& record_for(const at::Tensor& parameter);

  mutable std::mutex mutex_;
  std::unordered_map<TensorId, Record> records_;
};

}  // namespace ddplaunch
