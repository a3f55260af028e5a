#pragma once

#include <optional>
#include <string>
#include <vector>

#include "worker/comm/mesh.h"
#include "worker/comm/shard_range.h"
#include "worker/formats/partition.h"
#include "worker/model/shard_guard.h"

namespace ddplaunch {

// How a parameter is sharded over a group. A rank holds one shard of its gradient and of its
// optimizer state. With ZeRO the parameter itself is full, and with FSDP it is a shard too.
struct ShardSpec {
  const ProcessGroup& group;
  bool is_fsdp;
  std::vector<std::int64_t> shape;  // Of the parameter before it is sharded.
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

// How a weight of a tensor-parallel layer is divided over the mesh's tensor group.
struct PartitionSpec {
  std::vector<Partition> of_ranks;
  std::size_t rank;
  c10::intrusive_ptr<ShardGuard> gradient_guard;

  const Partition& own() const { return of_ranks[rank]; }
};

// Which values of a full tensor this rank holds. It may hold a partition, a shard, or a shard of a
// partition.
struct Layout {
  const DeviceMesh* mesh = nullptr;  // Null only outside a job.
  const PartitionSpec* partition = nullptr;
  const ShardSpec* sharding = nullptr;

  bool is_divided() const { return partition != nullptr || sharding != nullptr; }
  // For errors. The tensor must be divided.
  const std::string& name() const {
    return sharding != nullptr ? sharding->name() : partition->gradient_guard->name;
  }
  at::IntArrayRef full_shape(const at::Tensor& own) const;
  // The ranks that hold the same values as this one. Null if no other does.
  const ProcessGroup* copies() const;
  // In a sum over the world, only these ranks count. Each value then counts once.
  bool is_first_copy() const { return copies() == nullptr || copies()->rank() == 0; }

  // It reads only this rank's values.
  StoredTensor own_part_of(const StoredTensor& full) const;
  // Collective. Fills `full`, which is a contiguous tensor on the host.
  void gather(const at::Tensor& own, const at::Tensor& full, const std::string& caller) const;
};

}  // namespace ddplaunch
