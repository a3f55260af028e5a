#include "worker/fsdp/cross_replica_reducer.h"

#include <utility>

#include "worker/comm/collectives.h"
#include "worker/comm/tensor_groups.h"

namespace ddplaunch {

void CrossReplicaReducer::start(const Tensors& parameters, bool in_bfloat16) {
  if (!shards_have_copies()) return;
  const auto copies_of = [&](const at::Tensor& parameter) {
    return registry_.layout_of_state(parameter).copies();
  };
  Tensors wanted = parameters;
  std::erase_if(wanted, [&](const at::Tensor& parameter) {
    return copies_of(parameter) == nullptr || !started_.insert(id_of(parameter)).second;
  });
  for (const Indices& indices : group_by(wanted, copies_of)) {
    const Tensors alike = select(wanted, indices);
    Tensors shards;
    for (const at::Tensor& parameter : alike) {
      const at::Tensor gradient = std::exchange(parameter.mutable_grad(), {});
      const std::int64_t count = registry_.sharding_of(parameter)->range.count;
      shards.push_back(gradient.defined() ? without_guard(gradient).view(-1)
                                          : at::zeros({count}, parameter.options()));
    }
    in_flight_.push_back(
        {alike, start_all_reduce(*copies_of(alike[0]), "backward's all_reduce of shards",
                                 std::move(shards), in_bfloat16)});
  }
}

void CrossReplicaReducer::finish() {
  for (const auto& [parameters, pending] : std::exchange(in_flight_, {})) {
    const Tensors sums = pending();
    for (std::size_t index = 0; index < sums.size(); ++index) {
      const at::Tensor& parameter = parameters[index];
      parameter.mutable_grad() = registry_.sharding_of(parameter)->as_shard(sums[index]);
    }
  }
}

}  // namespace ddplaunch
