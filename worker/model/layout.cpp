#include "worker/model/layout.h"

#include <ATen/ATen.h>

#include "worker/comm/collectives.h"

namespace ddplaunch {

std::vector<std::int64_t> ShardSpec::shard_shape() const {
  std::vector<std::int64_t> sizes{range.count};
  if (is_fsdp && shape.size() > 1) sizes.resize(shape.size(), 1);
  return sizes;
}

at::Tensor ShardSpec::as_shard(const at::Tensor& flat) const {
  return flat.view(shard_shape()).variable_data();
}

at::Tensor ShardSpec::shard_of_gradient(const at::Tensor& gradient) const {
  if (guard_of(gradient) != nullptr) return gradient;
  return with_guard(is_fsdp ? gradient : local_shard(group, gradient.to_dense()), gradient_guard);
}

at::IntArrayRef Layout::full_shape(const at::Tensor& own) const {
  if (partition != nullptr) return partition->own().full_shape;
  return sharding != nullptr ? sharding->shape : own.sizes();
}

const ProcessGroup* Layout::copies() const {
  if (mesh == nullptr) return nullptr;
  return mesh->along(DeviceMesh::kAll - (partition != nullptr ? +DeviceMesh::kTensor : 0) -
                     (sharding != nullptr ? +DeviceMesh::kShard : 0));
}

StoredTensor Layout::own_part_of(const StoredTensor& full) const {
  const StoredTensor own = partition != nullptr ? partition_of(full, partition->own()) : full;
  return sharding != nullptr ? own.part(sharding->range.first, sharding->range.count) : own;
}

void Layout::gather(const at::Tensor& own, const at::Tensor& full,
                    const std::string& caller) const {
  at::Tensor values = own.variable_data().cpu();
  if (sharding != nullptr) {
    const at::Tensor shard = values.view(-1);
    values = partition != nullptr ? at::empty(sharding->shape, own.dtype()) : full;
    start_all_gather(sharding->group, caller, {shard}, {values.numel()})({values});
  }
  if (partition == nullptr) return;
  const Tensors of_ranks = all_gather(*mesh->tensor(), values);
  for (std::size_t rank = 0; rank < of_ranks.size(); ++rank) {
    partition->of_ranks[rank].put_into(full, of_ranks[rank]);
  }
}

}  // namespace ddplaunch
