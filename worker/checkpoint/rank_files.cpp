#include "worker/checkpoint/rank_files.h"

#include <algorithm>
#include <unordered_map>

#include "worker/checkpoint/save_plan.h"
#include "worker/comm/collectives.h"
#include "worker/formats/safetensors_file.h"
#include "worker/formats/shards.h"

namespace ddplaunch {
namespace {

constexpr const char* kSaveCall = "a checkpoint's save";
// A larger tensor is reduced to a checksum on its own device.
constexpr std::size_t kMaxHashedBytes = std::size_t{64} << 10U;

// Never negative, so that it can be negated.
std::int64_t digest_of(std::string_view bytes) {
  return static_cast<std::int64_t>(std::hash<std::string_view>()(bytes) >> 1U);
}

std::int64_t digest_of(const at::Tensor& tensor) {
  if (why_unsavable(tensor)) return 0;  // The save will say that.
  const at::Tensor values =
      (tensor.nbytes() > kMaxHashedBytes ? checksum_of(tensor) : tensor.detach())
          .cpu()
          .contiguous();
  return digest_of(
      std::string_view(static_cast<const char*>(values.const_data_ptr()), values.nbytes()));
}

// What a tensor is, as far as the replicas know.
class Kinds {
 public:
  explicit Kinds(const ParameterRegistry& registry) : registry_(registry) {
    for (const auto& [replica, buffers] : registry.buffers) {
      for (const NamedTensor& buffer : buffers.list()) {
        is_local_[id_of(buffer.tensor)] = buffers.are_local;
      }
    }
  }

  bool is_buffer(const Entry& entry) const { return is_local_.contains(id_of(entry.owner)); }

  SaveItem::Kind of(const Entry& entry) const {
    using enum SaveItem::Kind;
    if (entry.layout.is_divided()) return kShard;
    const auto place = registry_.place_of(entry.owner);
    if (place && place->is_checked_for_drift) return kReplicated;
    return is_buffer(entry) && (is_local_.at(id_of(entry.owner)) || entry.is_resized) ? kLocalBuffer
                                                                                      : kOther;
  }

 private:
  const ParameterRegistry& registry_;
  std::unordered_map<TensorId, bool> is_local_;
};

SaveItem item_for(const Entry& entry, SaveItem::Kind kind) {
  if (!entry.tensor.defined() || entry.tensor.layout() != at::kStrided) return {kind, 0};
  if (kind != SaveItem::Kind::kShard) return {kind, entry.tensor.nbytes()};
  const Layout& layout = entry.layout;
  const ProcessGroup* copies = layout.copies();
  const auto values =
      static_cast<std::size_t>(c10::multiply_integers(layout.full_shape(entry.tensor)));
  return {.kind = kind,
          .bytes = values * entry.tensor.itemsize(),
          .is_needed = entry.tensor.numel() > 0 || layout.sharding == nullptr ||
                       layout.sharding->group.rank() == 0,
          .copy = copies != nullptr ? copies->rank() : 0,
          .copies = copies != nullptr ? copies->size() : 1};
}

void add_entry(const Entry& entry, std::map<std::string, at::Tensor>& file) {
  const auto [mesh, partition, sharding] = entry.layout;
  const std::string key =
      partition != nullptr ? key_of_partition(entry.key, partition->own()) : entry.key;
  if (sharding != nullptr) {
    file[key_of_shard(key, sharding->shape, sharding->range.first)] =
        entry.tensor.detach().view(-1);
    return;
  }
  file[key] = entry.tensor;
  if (entry.is_resized) file[key_of_resized_mark(entry.key)] = tensor_of_number(true);
}

}  // namespace

RankFiles select_rank_files(const StateDict& state, const ProcessGroup& group,
                            const ParameterRegistry& registry, const RankInfo* place) {
  const Kinds kinds(registry);
  std::vector<SaveItem> items;
  items.reserve(state.shared.size());
  for (const Entry& entry : state.shared) items.push_back(item_for(entry, kinds.of(entry)));
  const std::vector<SaveTo> plan = plan_save(items, group.rank(), group.size());
  const std::vector<SaveTo> within_node =
      place != nullptr ? plan_save(items, place->local_rank, place->local_world_size) : plan;

  RankFiles files;
  for (const Entry& entry : state.own) add_entry(entry, files.own);
  for (std::size_t index = 0; index < items.size(); ++index) {
    const Entry& entry = state.shared[index];
    const bool is_replicated = items[index].kind == SaveItem::Kind::kReplicated;
    files.layout += fmt::format("{} {}\n", entry.key, is_replicated ? items[index].bytes : 0);
    files.has_shards = files.has_shards || entry.layout.is_divided();
    files.has_partitions = files.has_partitions || entry.layout.partition != nullptr;
    if (is_replicated && place != nullptr) {
      if (within_node[index] == SaveTo::kSharedFile) add_entry(entry, files.replicated);
      continue;
    }
    if (plan[index] == SaveTo::kRankFile) add_entry(entry, files.own);
    if (plan[index] == SaveTo::kSharedFile) add_entry(entry, files.shared);
  }
  return files;
}

void require_same_layout(const RankFiles& files, const ProcessGroup& group) {
  if (!differ_between_ranks(group, {digest_of(files.layout)}, kSaveCall)[0]) return;
  throw Error(
      "the ranks have different things to save. Track the same names on every rank, and step "
      "their optimizers alike.");
}

std::vector<std::string> find_unequal(const StateDict& state, const ProcessGroup& group,
                                      const ParameterRegistry& registry) {
  if (group.size() == 1) return {};
  const Kinds kinds(registry);
  std::vector<std::int64_t> digests;
  digests.reserve(state.shared.size());
  for (const Entry& entry : state.shared) {
    // A replica's buffers are meant to become rank 0's.
    const bool may_differ = kinds.of(entry) == SaveItem::Kind::kOther && !kinds.is_buffer(entry);
    digests.push_back(may_differ ? digest_of(entry.tensor) : 0);
  }
  const std::vector<bool> differs = differ_between_ranks(group, digests, kSaveCall);
  std::vector<std::string> keys;
  for (std::size_t index = 0; index < differs.size(); ++index) {
    if (differs[index]) keys.push_back(state.shared[index].key);
  }
  return keys;
}

}  // namespace ddplaunch
