#include "worker/model/digest.h"

#include "worker/comm/collectives.h"
#include "worker/comm/tensor_groups.h"
#include "worker/formats/frozen.h"

namespace ddplaunch {

std::uint64_t local_digest_of(const at::Tensor& parameter, ParameterRegistry& registry) {
  const Layout layout = registry.layout_of(parameter);
  const std::int64_t first = layout.sharding != nullptr ? layout.sharding->range.first : 0;
  if (layout.partition == nullptr) return digest_of_values(parameter, first);
  const at::Tensor values = parameter.detach().cpu().flatten();
  std::uint64_t sum = 0;
  layout.partition->own().for_each_run(first, values.numel(), [&](const Partition::Run& run) {
    sum += digest_of_values(values.narrow(0, run.in_partition - first, run.length), run.in_full);
  });
  return sum;
}

// The halves are added separately, because the backends add signed integers.
std::vector<std::uint64_t> sum_over_ranks(const ProcessGroup& group,
                                          const std::vector<std::uint64_t>& numbers) {
  std::vector<std::int64_t> halves;
  for (const std::uint64_t number : numbers) {
    halves.push_back(static_cast<std::int64_t>(number >> 32U));
    halves.push_back(static_cast<std::uint32_t>(number));
  }
  all_reduce(group, halves, Op::kSum, "the digests of frozen parameters");
  std::vector<std::uint64_t> sums;
  for (std::size_t index = 0; index < halves.size(); index += 2) {
    sums.push_back((static_cast<std::uint64_t>(halves[index]) << 32U) +
                   static_cast<std::uint64_t>(halves[index + 1]));
  }
  return sums;
}

std::vector<std::uint64_t> full_digests(const Tensors& parameters, std::vector<std::uint64_t> local,
                                        ParameterRegistry& registry) {
  // Each replica adds up its own parts, as the copies of a part could differ.
  for (const int axis : {DeviceMesh::kShard, DeviceMesh::kTensor}) {
    const ProcessGroup* group = nullptr;
    Indices places;
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      const auto [mesh, partition, sharding] = registry.layout_of(parameters[index]);
      if (axis == DeviceMesh::kShard ? sharding == nullptr : partition == nullptr) continue;
      group = &mesh->at(axis);
      places.push_back(index);
    }
    if (group == nullptr) continue;
    const std::vector<std::uint64_t> sums = sum_over_ranks(*group, select(local, places));
    for (std::size_t index = 0; index < sums.size(); ++index) local[places[index]] = sums[index];
  }
  return local;
}

}  // namespace ddplaunch
