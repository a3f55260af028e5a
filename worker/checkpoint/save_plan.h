#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

// Decides which rank writes which tensor of a checkpoint. It neither reads them nor communicates.
namespace ddplaunch {

// A tensor that is tracked for all ranks together.
struct SaveItem {
  enum class Kind : std::uint8_t {
    kShard,        // Each rank holds a different part.
    kReplicated,   // The drift check keeps it equal on all ranks, so any rank can write it.
    kLocalBuffer,  // Each rank has its own. Rank 0's serves ranks that are added later.
    kOther,        // Rank 0's value counts.
  };

  Kind kind;
  std::size_t bytes;
};

enum class SaveTo : std::uint8_t { kNowhere, kSharedFile, kRankFile };

// Where `rank` writes each item.
inline std::vector<SaveTo> plan_save(const std::vector<SaveItem>& items, int rank, int ranks) {
  using enum SaveItem::Kind;
  std::vector<SaveTo> plan(items.size(), SaveTo::kNowhere);
  std::vector<std::size_t> replicated;
  for (std::size_t index = 0; index < items.size(); ++index) {
    const auto [kind, bytes] = items[index];
    if (kind == kReplicated) {
      replicated.push_back(index);
    } else if (rank == 0 || (kind == kShard && bytes > 0)) {
      plan[index] = SaveTo::kSharedFile;
    } else if (kind == kLocalBuffer) {
      plan[index] = SaveTo::kRankFile;
    }
  }
  // The largest tensor goes first, to the rank that has the fewest bytes so far. A tie goes to the
  // highest rank, because rank 0 also writes all the other tensors.
  std::ranges::stable_sort(replicated, std::greater(),
                           [&](std::size_t index) { return items[index].bytes; });
  std::vector<std::size_t> loads(static_cast<std::size_t>(ranks));
  for (const std::size_t index : replicated) {
    const auto least = std::ranges::min_element(loads.rbegin(), loads.rend());
    *least += items[index].bytes;
    if (loads.rend() - least - 1 == rank) plan[index] = SaveTo::kSharedFile;
  }
  return plan;
}

}  // namespace ddplaunch
