#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "worker/model/layout.h"
#include "worker/model/model.h"
#include "worker/model/unreduced_gradients.h"

namespace ddplaunch {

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

  explicit ParameterRegistry(const DeviceMesh* mesh = nullptr) : mesh_(mesh) {}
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
  // Null for any other tensor.
  ShardSpec* sharding_of(const at::Tensor& tensor);

  void add_partitioned(const at::Tensor& parameter, PartitionSpec partition);
  // Of a parameter's values, and of its reduced gradient and optimizer state. They differ by ZeRO.
  Layout layout_of(const at::Tensor& tensor) const;
  Layout layout_of_state(const at::Tensor& parameter) const;

  UnreducedGradients unreduced;
  std::unordered_map<const Replica*, ReplicaBuffers> buffers;

 private:
  struct Record {
    WeakTensor tensor;
    std::optional<Place> place{};
    std::optional<ShardSpec> sharding{};
    std::optional<PartitionSpec> partition{};
    bool was_trained = false;
  };

  Record& record_for(const at::Tensor& parameter);

  const DeviceMesh* mesh_;
  mutable std::mutex mutex_;
  std::unordered_map<TensorId, Record> records_;
};

// Collective. Gives all ranks that hold a copy of a tensor's values those of the first such rank.
void broadcast_to_copies(const Tensors& tensors, const ParameterRegistry& registry);

}  // namespace ddplaunch
