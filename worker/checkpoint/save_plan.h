#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <vector>

// Decides which rank writes which tensor of a checkpoint. It neither reads them nor communicates.
namespace ddplaunch {

// A tensor that is tracked for all ranks together.
struct SaveItem {
  enum class Kind : std::uint8_t {
    kShard,        // The ranks hold different parts. One copy of each part is written.
    kReplicated,   // The drift check keeps it equal on all ranks, so any rank can write it.
    kLocalBuffer,  // Each rank has its own. Rank 0's serves ranks that are added later.
    kOther,        // Rank 0's value counts.
  };

  Kind kind;
  std::size_t bytes;  // Of the full tensor.
  // The rest is for a shard. Most empty ones are not needed.
  bool is_needed = true;
  int copy = 0;  // This rank's number among those that hold the same part.
  int copies = 1;
};

enum class SaveTo : std::uint8_t { kNowhere, kSharedFile, kRankFile };

// Where `rank` writes each item.
inline std::vector<SaveTo> plan_save(const std::vector<SaveItem>& items, int rank, int ranks) {
  using enum SaveItem::Kind;
  std::vector<SaveTo> plan(items.size(), SaveTo::kNowhere);
  std::vector<std::size_t> on_several_ranks;
  for (std::size_t index = 0; index < items.size(); ++index) {
    const SaveItem::Kind kind = items[index].kind;
    if (kind == kReplicated || kind == kShard) {
      on_several_ranks.push_back(index);
    } else if (rank == 0) {
      plan[index] = SaveTo::kSharedFile;
    } else if (kind == kLocalBuffer) {
      plan[index] = SaveTo::kRankFile;
    }
  }
  // The largest tensor goes first, to the copy that has the fewest bytes so far. A tie goes to the
  // highest rank, because rank 0 also writes all the other tensors.
  std::ranges::stable_sort(on_several_ranks, std::greater(),
                           [&](std::size_t index) { return items[index].bytes; });
  std::map<std::pair<SaveItem::Kind, int>, std::vector<std::size_t>> loads_by_copies;
  for (const std::size_t index : on_several_ranks) {
    const SaveItem& item = items[index];
    const auto [copy, copies] =
        item.kind == kShard ? std::pair(item.copy, item.copies) : std::pair(rank, ranks);
    auto& loads = loads_by_copies.try_emplace({item.kind, copies}, copies).first->second;
    const auto least = std::ranges::min_element(loads.rbegin(), loads.rend());
    *least += item.bytes;
    if (item.is_needed && loads.rend() - least - 1 == copy) plan[index] = SaveTo::kSharedFile;
  }
  return plan;
}

}  // namespace ddplaunch
