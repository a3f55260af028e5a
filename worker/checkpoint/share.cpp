#include "worker/checkpoint/share.h"

#include <algorithm>
#include <unordered_set>

#include "worker/comm/collectives.h"
#include "worker/formats/pieces.h"

namespace ddplaunch {
namespace {

constexpr std::size_t kMaxComparedBytes = std::size_t{64} << 10U;

using TensorSet = std::unordered_set<const c10::TensorImpl*>;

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
std::optional<std::size_t> first_difference(const Group& group, std::vector<std::int64_t> numbers) {
  const std::size_t count = numbers.size();
  for (std::size_t index = 0; index < count; ++index) numbers.push_back(-numbers[index]);
  all_reduce(group, numbers, Op::kMax, "a checkpoint's save");
  for (std::size_t index = 0; index < count; ++index) {
    if (numbers[index] != -numbers[count + index]) return index;
  }
  return std::nullopt;
}

// Largest first, each to the rank that has the least so far.
void divide(std::vector<const Entry*> entries, const Group& group, Share& share) {
  std::ranges::stable_sort(entries, std::greater(),
                           [](const Entry* entry) { return entry->tensor.nbytes(); });
  std::vector<std::size_t> loads(static_cast<std::size_t>(group.size()));
  for (const Entry* entry : entries) {
    const auto least =
        std::ranges::min_element(loads.rbegin(), loads.rend());  // Rank 0 has the rest too.
    *least += entry->tensor.nbytes();
    if (loads.rend() - least - 1 == group.rank()) share.shared[entry->key] = entry->tensor;
  }
}

}  // namespace

Share share_out(const Contents& contents, const Group& group, const DataParallel& parallel) {
  TensorSet equal;
  TensorSet local;
  for (const Replica& replica : parallel.replicas()) {
    for (const auto& buffer : replica.local_buffers()) {
      local.insert(buffer.tensor.unsafeGetTensorImpl());
    }
    if (!replica.checks_drift()) continue;
    for (const auto& weight : replica.parameters()) {
      equal.insert(weight.tensor().unsafeGetTensorImpl());
    }
  }

  Share share;
  for (const Entry& entry : contents.own) share.own[entry.key] = entry.tensor;
  std::vector<const Entry*> divided;
  for (const Entry& entry : contents.shared) {
    const c10::TensorImpl* owner = entry.owner.unsafeGetTensorImpl();
    share.layout += entry.key + '\n';
    if (const Division* whole = entry.piece_of) {
      share.has_pieces = true;
      if (whole->cut.count == 0 && group.rank() > 0) continue;
      share.shared[key_of_piece(entry.key, whole->shape, whole->cut.first)] = entry.tensor;
    } else if (equal.contains(owner)) {
      divided.push_back(&entry);
      share.layout += std::to_string(entry.tensor.nbytes());
    } else if (group.rank() == 0) {
      share.shared[entry.key] = entry.tensor;
    } else if (local.contains(owner)) {
      share.own[entry.key] = entry.tensor;
    }
  }
  divide(divided, group, share);
  return share;
}

void require_same_layout(const Share& share, const Group& group) {
  if (!first_difference(group, {digest_of(share.layout)})) return;
  throw Error(
      "the ranks have different things to save. Track the same names on every rank, and step "
      "their optimizers alike.");
}

std::optional<std::string> find_unequal(const Contents& contents, const Group& group) {
  std::vector<std::int64_t> digests;
  digests.reserve(contents.shared.size());
  for (const Entry& entry : contents.shared) {
    digests.push_back(
        entry.owner.defined() || entry.piece_of != nullptr ? 0 : digest_if_small(entry.tensor));
  }
  const auto index = first_difference(group, digests);
  return index ? std::optional(contents.shared[*index].key) : std::nullopt;
}

}  // namespace ddplaunch
