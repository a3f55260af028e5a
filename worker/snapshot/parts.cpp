#include "worker/snapshot/parts.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>

namespace ddplaunch {
namespace {

// Where the parts of one snapshot are, as one node prefers to read them.
class PartFinder {
 public:
  PartFinder(const std::vector<HeldPart>& held, const SnapshotFacts& snapshot, int node)
      : snapshot_(snapshot) {
    std::map<int, std::vector<HeldPart>> replicas;
    for (const HeldPart& one : held) {
      if (one.part.facts != snapshot) continue;
      if (one.part.kind == SnapshotPart::kReplicated) {
        replicas[one.node].push_back(one);
      } else if (const auto [known, is_new] =
                     others_.try_emplace({one.part.kind, one.part.rank}, one);
                 !is_new && one.node == node) {
        known->second = one;
      }
    }
    std::erase_if(replicas, [](const auto& entry) {
      return std::ssize(entry.second) != entry.second[0].part.local_size;
    });
    // Several new nodes thus read from different old ones.
    const auto nearest = replicas.lower_bound(node);
    if (!replicas.empty()) {
      replica_ = (nearest != replicas.end() ? nearest : replicas.begin())->second;
    }
  }

  // What every rank reads.
  std::optional<std::vector<HeldPart>> common_parts() const {
    std::optional<std::vector<HeldPart>> parts = replica_;
    // Without shards, only rank 0 has anything in its shared part.
    const int writers = snapshot_.has_shards != 0 ? snapshot_.world_size : 1;
    for (int rank = 0; parts && rank < writers; ++rank) {
      const HeldPart* shared = find(SnapshotPart::kShared, rank);
      if (shared == nullptr) return std::nullopt;
      parts->push_back(*shared);
    }
    return parts;
  }

  const HeldPart* find(SnapshotPart::Kind kind, int rank) const {
    const auto found = others_.find({kind, rank});
    return found != others_.end() ? &found->second : nullptr;
  }

 private:
  SnapshotFacts snapshot_;
  std::optional<std::vector<HeldPart>> replica_;
  std::map<std::pair<SnapshotPart::Kind, int>, HeldPart> others_;
};

}  // namespace

std::optional<SnapshotFacts> newest_complete(const std::vector<HeldPart>& held, int world_size,
                                             std::optional<std::uint64_t> directory) {
  std::set<SnapshotFacts, std::greater<>> newest_first;
  for (const HeldPart& one : held) newest_first.insert(one.part.facts);
  for (const SnapshotFacts& snapshot : newest_first) {
    if (directory && snapshot.directory != directory) continue;
    const PartFinder finder(held, snapshot, 0);
    bool is_complete = finder.common_parts().has_value();
    for (int rank = 0; rank < std::min(world_size, snapshot.world_size); ++rank) {
      is_complete = is_complete && finder.find(SnapshotPart::kOwn, rank) != nullptr;
    }
    if (is_complete) return snapshot;
  }
  return std::nullopt;
}

std::optional<std::vector<HeldPart>> parts_to_read(const std::vector<HeldPart>& held,
                                                   const SnapshotFacts& snapshot, int rank,
                                                   int node) {
  const PartFinder finder(held, snapshot, node);
  auto parts = finder.common_parts();
  if (!parts || rank >= snapshot.world_size) return parts;
  const HeldPart* own = finder.find(SnapshotPart::kOwn, rank);
  if (own == nullptr) return std::nullopt;
  parts->push_back(*own);
  return parts;
}

std::size_t distance_of_copies(const std::vector<std::string>& hosts) {
  const std::size_t nodes = hosts.size();
  for (std::size_t distance = 1; distance < nodes; ++distance) {
    std::size_t node = 0;
    while (node < nodes && hosts[node] != hosts[(node + distance) % nodes]) ++node;
    if (node == nodes) return distance;
  }
  return 1;
}

}  // namespace ddplaunch
