#include "worker/optim/zero.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <utility>

#include "worker/capture/recording.h"
#include "worker/comm/collectives.h"
#include "worker/model/parameter_registry.h"

namespace ddplaunch {
namespace {

// Over Gloo and NCCL two buckets are in flight at a time, each with a copy. Each costs launches.
constexpr std::size_t kMinGatherBytes = std::size_t{32} << 20U;
constexpr std::size_t kMaxGatherBytes = std::size_t{256} << 20U;
constexpr std::size_t kGathers = 4;

void require_sharded_state(const torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
                           const ShardSpec& sharding, const StateTensors& state_tensors) {
  const auto state = optimizer.state().find(id_of(parameter));
  if (state == optimizer.state().end()) return;
  for (const at::Tensor& tensor : state_tensors(*state->second)) {
    if (!tensor.defined() || tensor.sizes() == c10::IntArrayRef(sharding.range.count)) continue;
    throw Error(
        "the optimizer has state for all of {}, which is split among the ranks. Call ctx.replicate "
        "before its first step and before restore(), and load its state from a checkpoint.",
        sharding.name());
  }
}

}  // namespace

ZeroShards::ZeroShards(const torch::optim::Optimizer& optimizer,
                       const StateTensors& state_tensors) {
  ska::flat_hash_set<const ShardSpec*> seen;
  for (std::size_t group = 0; group < optimizer.param_groups().size(); ++group) {
    for (const at::Tensor& parameter : optimizer.param_groups()[group].params()) {
      ShardSpec* sharding = ParameterRegistry::active().sharding_of(parameter);
      if (sharding == nullptr || !parameter.grad().defined() || !seen.insert(sharding).second) {
        continue;
      }
      Recording::before_each_step([&optimizer, group, sharding, parameter] {
        sharding->latest_rate = optimizer.param_groups()[group].options().get_lr();
        bump_version(parameter);  // Neither an all-gather nor LibTorch's SGD does that.
      });
      if (sharding->is_fsdp) continue;
      require_sharded_state(optimizer, parameter, *sharding, state_tensors);
      parameter.mutable_grad() = sharding->shard_of_gradient(parameter.grad());
      const at::Tensor full = parameter.variable_data();
      const at::Tensor row_major = full.contiguous();
      shards_.push_back(
          {parameter, &sharding->group, full, row_major, local_shard(sharding->group, row_major)});
    }
  }
  for (const Shard& shard : shards_) swap_in_data(shard.parameter, shard.values);
}

ZeroShards::~ZeroShards() {
  for (const Shard& shard : shards_) swap_in_data(shard.parameter, shard.full);
}

std::size_t ZeroShards::bucket_bytes() const {
  std::size_t total = 0;
  for (const Shard& shard : shards_) total += shard.full.nbytes();
  const c10::Device device = shards_[0].full.device();
  const std::size_t usual = device.is_cpu()
                                ? kMinGatherBytes
                                : std::clamp(total / kGathers, kMinGatherBytes, kMaxGatherBytes);
  return std::min(usual, shards_[0].group->backend_for(device).max_bucket_bytes());
}

void ZeroShards::update_and_gather(const std::function<void(const IsInBucket&)>& update) const {
  ska::flat_hash_map<TensorId, std::size_t> bucket_of;
  std::vector<std::vector<const Shard*>> buckets;
  const std::size_t limit = shards_.empty() ? 0 : bucket_bytes();
  std::size_t bytes = limit;
  for (const Shard& shard : shards_) {
    if (bytes >= limit || buckets.back()[0]->group != shard.group) {
      buckets.emplace_back();
      bytes = 0;
    }
    buckets.back().push_back(&shard);
    bucket_of[id_of(shard.parameter)] = buckets.size() - 1;
    bytes += shard.full.nbytes();
  }

  std::function<void()> finish_previous = [] {};
  for (std::size_t number = 0; number < buckets.size(); ++number) {
    update([&](const at::Tensor& parameter) {
      const auto found = bucket_of.find(id_of(parameter));
      return found != bucket_of.end() && found->second == number;
    });
    Tensors own;
    Tensors full_tensors;
    std::vector<std::int64_t> sizes;
    for (const Shard* shard : buckets[number]) {
      own.push_back(shard->values);
      full_tensors.push_back(shard->row_major);
      sizes.push_back(shard->full.numel());
    }
    const ProcessGroup& group = *buckets[number][0]->group;
    const auto finish = start_all_gather(group, "an optimizer's all_gather", own, sizes);
    std::exchange(finish_previous, [finish, full_tensors] { finish(full_tensors); })();
    // Shared memory copies when it finishes, and the shards are in the cache now.
    if (group.backend_kind() == BackendKind::kShm) std::exchange(finish_previous, [] {})();
  }
  update([&](const at::Tensor& parameter) { return bucket_of.count(id_of(parameter)) == 0; });
  finish_previous();
  for (const Shard& shard : shards_) {
    if (!shard.row_major.is_same(shard.full)) shard.full.copy_(shard.row_major);
  }
}

}  // namespace ddplaunch
