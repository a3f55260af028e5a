#include "worker/optim/zero.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "worker/capture/recording.h"
#include "worker/comm/collectives.h"
#include "worker/formats/non_finite.h"
#include "worker/model/parameter_registry.h"

namespace ddplaunch {
namespace {

constexpr const char* kCaller = "an optimizer's all_gather";
// Over Gloo and NCCL two buckets are in flight at a time, each with a copy. Each costs launches.
constexpr std::size_t kMinGatherBytes = std::size_t{32} << 20U;
constexpr std::size_t kMaxGatherBytes = std::size_t{256} << 20U;
constexpr std::size_t kGathers = 4;
// So many values of a parameter, its gradient and its state fit into a core's cache.
constexpr std::int64_t kChunkValues = std::int64_t{1} << 16U;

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

bool range_is_finite(const at::Tensor& flat, std::int64_t first, std::int64_t count) {
  const std::string_view bytes(static_cast<const char*>(flat.const_data_ptr()), flat.nbytes());
  const auto start = static_cast<std::size_t>(std::min(first, flat.numel()) * flat.element_size());
  return count_non_finite(
             bytes.substr(start, static_cast<std::size_t>(count * flat.element_size())),
             flat.scalar_type()) == 0;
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
          {parameter, sharding, full, row_major, local_shard(sharding->group, row_major)});
    }
  }
  for (const Shard& shard : shards_) swap_in_data(shard.parameter, shard.values);
}

ZeroShards::~ZeroShards() {
  for (const Shard& shard : shards_) swap_in_data(shard.parameter, shard.full);
}

std::vector<ZeroShards::Bucket> ZeroShards::buckets() const {
  if (shards_.empty()) return {};
  std::size_t total = 0;
  for (const Shard& shard : shards_) total += shard.full.nbytes();
  const c10::Device device = shards_[0].full.device();
  const std::size_t limit =
      std::min(device.is_cpu() ? kMinGatherBytes
                               : std::clamp(total / kGathers, kMinGatherBytes, kMaxGatherBytes),
               shards_[0].sharding->group.backend_for(device).max_bucket_bytes());

  std::vector<Bucket> all;
  std::size_t bytes = limit;
  for (const Shard& shard : shards_) {
    if (bytes >= limit || &all.back()[0]->sharding->group != &shard.sharding->group) {
      all.emplace_back();
      bytes = 0;
    }
    all.back().push_back(&shard);
    bytes += shard.full.nbytes();
  }
  return all;
}

std::function<void()> ZeroShards::start_gather(const Bucket& bucket) {
  Tensors own;
  Tensors full_tensors;
  std::vector<std::int64_t> sizes;
  for (const Shard* shard : bucket) {
    own.push_back(shard->values);
    full_tensors.push_back(shard->row_major);
    sizes.push_back(shard->full.numel());
  }
  return [finish = start_all_gather(bucket[0]->sharding->group, kCaller, own, sizes),
          full_tensors] { finish(full_tensors); };
}

// Memory bandwidth limits a large update. So each chunk is checked and sent while it is in the
// cache.
void ZeroShards::update_and_gather_in_chunks(const Bucket& bucket, const FusedCalls& calls) {
  Tensors full_tensors;
  std::int64_t longest = 0;
  for (const Shard* shard : bucket) {
    full_tensors.push_back(shard->row_major);
    longest = std::max(longest, shard->sharding->range.padded_count);
    // FiniteCheck divides a tensor in memory order, which must be the order of the shards.
    if (shard->row_major.is_same(shard->full)) {
      shard->sharding->finite_at_version = version_of(shard->parameter);
    }
  }
  for (std::int64_t first = 0; first < longest; first += kChunkValues) {
    for (const FusedCall& call : calls) call.run_on_range(first, kChunkValues);
    for (const Shard* shard : bucket) {
      if (!range_is_finite(shard->values, first, kChunkValues)) {
        shard->sharding->finite_at_version.reset();
      }
    }
    all_gather_range(bucket[0]->sharding->group, kCaller, full_tensors, first, kChunkValues);
  }
}

void ZeroShards::update_and_gather(
    const std::function<FusedCalls(const IsInBucket&)>& update) const {
  const std::vector<Bucket> all = buckets();
  ska::flat_hash_map<TensorId, const Bucket*> bucket_of;
  for (const Bucket& bucket : all) {
    for (const Shard* shard : bucket) bucket_of[id_of(shard->parameter)] = &bucket;
  }
  const auto calls_for = [&](const Bucket* bucket) {
    return update([&](const at::Tensor& parameter) {
      const auto found = bucket_of.find(id_of(parameter));
      return (found == bucket_of.end() ? nullptr : found->second) == bucket;
    });
  };

  std::function<void()> finish_previous = [] {};
  for (const Bucket& bucket : all) {
    if (bucket[0]->sharding->group.backend_kind() == BackendKind::kShm) {
      update_and_gather_in_chunks(bucket, calls_for(&bucket));
      continue;
    }
    for (const FusedCall& call : calls_for(&bucket)) call.run();
    std::exchange(finish_previous, start_gather(bucket))();
  }
  for (const FusedCall& call : calls_for(nullptr)) call.run();
  finish_previous();
  for (const Shard& shard : shards_) {
    if (!shard.row_major.is_same(shard.full)) shard.full.copy_(shard.row_major);
  }
}

}  // namespace ddplaunch
