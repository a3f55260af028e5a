#include "worker/checkpoint/rank_files.h"

#include <algorithm>
#include <unordered_set>

#include "worker/checkpoint/save_plan.h"
#include "worker/comm/collectives.h"
#include "worker/formats/shards.h"

namespace ddplaunch {
namespace {

constexpr std::size_t kMaxComparedBytes = std::size_t{64} << 10U;

// Never negative, so that it can be negated.
std::int64_t digest_of(std::string_view bytes) {
  return static_cast<std::int64_t>(std::hash<std::string_view>()(bytes) >> 1U);
}

std::int64_t digest_if_small(const at::Tensor& tensor) {
  if (tensor.nbytes() > kMaxComparedBytes) return 0;
  const at::Tensor values = tensor.detach().cpu().contiguous();
  return digest_of({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
}

// Collective. The index of the first number that differs between ranks.
std::optional<std::size_t> first_difference(const ProcessGroup& group,
                                            std::vector<std::int64_t> numbers) {
  const std::size_t count = numbers.size();
  for (std::size_t index = 0; index < count; ++index) numbers.push_back(-numbers[index]);
  all_reduce(group, numbers, Op::kMax, "a checkpoint's save");
  for (std::size_t index = 0; index < count; ++index) {
    if (numbers[index] != -numbers[count + index]) return index;
  }
  return std::nullopt;
}

}  // namespace

RankFiles select_rank_files(const StateDict& state, const ProcessGroup& group,
                            const ParameterRegistry& registry) {
  using enum SaveItem::Kind;
  std::unordered_set<TensorId> local_buffers;
  for (const auto& list_buffers : registry.local_buffers) {
    for (const NamedTensor& buffer : list_buffers()) local_buffers.insert(id_of(buffer.tensor));
  }
  const auto kind_of = [&](const Entry& entry) {
    if (entry.sharding != nullptr) return kShard;
    const auto place = registry.place_of(entry.owner);
    if (place && place->is_checked_for_drift) return kReplicated;
    return local_buffers.contains(id_of(entry.owner)) ? kLocalBuffer : kOther;
  };
  std::vector<SaveItem> items;
  items.reserve(state.shared.size());
  for (const Entry& entry : state.shared) {
    const bool is_dense = entry.tensor.defined() && entry.tensor.layout() == at::kStrided;
    items.push_back({kind_of(entry), is_dense ? entry.tensor.nbytes() : 0});
  }
  const std::vector<SaveTo> plan = plan_save(items, group.rank(), group.size());

  RankFiles files;
  for (const Entry& entry : state.own) files.own[entry.key] = entry.tensor;
  for (std::size_t index = 0; index < items.size(); ++index) {
    const auto& [key, tensor, owner, sharding] = state.shared[index];
    files.layout +=
        fmt::format("{} {}\n", key, items[index].kind == kReplicated ? items[index].bytes : 0);
    files.has_shards = files.has_shards || sharding != nullptr;
    if (plan[index] == SaveTo::kRankFile) files.own[key] = tensor;
    if (plan[index] != SaveTo::kSharedFile) continue;
    files.shared[sharding != nullptr ? key_of_shard(key, sharding->shape, sharding->range.first)
                                     : key] = tensor;
  }
  return files;
}

void require_same_layout(const RankFiles& files, const ProcessGroup& group) {
  if (!first_difference(group, {digest_of(files.layout)})) return;
  throw Error(
      "the ranks have different things to save. Track the same names on every rank, and step "
      "their optimizers alike.");
}

std::optional<std::string> find_unequal(const StateDict& state, const ProcessGroup& group) {
  std::vector<std::int64_t> digests;
  digests.reserve(state.shared.size());
  for (const Entry& entry : state.shared) {
    digests.push_back(
        entry.owner.defined() || entry.sharding != nullptr ? 0 : digest_if_small(entry.tensor));
  }
  const auto index = first_difference(group, digests);
  return index ? std::optional(state.shared[*index].key) : std::nullopt;
}

}  // namespace ddplaunch
