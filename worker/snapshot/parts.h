#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// What a snapshot consists of, and which nodes hold it. Nothing here reads memory or communicates.
namespace ddplaunch {

// What all parts of one snapshot have in common. A later snapshot compares greater.
struct SnapshotFacts {
  std::int64_t attempt = 0;
  std::int64_t number = 0;  // Within the attempt, from 1.
  std::int64_t step = 0;
  std::uint64_t directory = 0;  // A digest of the checkpoints' path.
  std::int64_t milliseconds_since_save = 0;
  std::int32_t world_size = 1;
  std::int16_t side = 0;  // Snapshots use two sides in turn, so the previous one stays whole.
  std::int16_t has_shards = 0;

  auto operator<=>(const SnapshotFacts&) const = default;
};

// One safetensors file of a snapshot, in some node's memory.
struct SnapshotPart {
  enum Kind : std::uint8_t {
    kReplicated,  // A node's ranks divide the tensors that all ranks have. Each node has them all.
    kShared,      // The rest of the rank's shared file in a checkpoint.
    kOwn,
  };

  SnapshotFacts facts{};
  std::uint64_t bytes = 0;
  std::int32_t rank = 0;
  std::int32_t local_rank = 0;
  std::int32_t local_size = 1;
  Kind kind = kReplicated;
  bool is_copy = false;  // Another node has written the original.
  bool is_whole = false;
};

struct HeldPart {
  int node = 0;
  SnapshotPart part{};
};

// The newest snapshot of which `held` has everything that a job of `world_size` ranks needs. Every
// rank gets the same answer. `directory` restricts the choice.
std::optional<SnapshotFacts> newest_complete(const std::vector<HeldPart>& held, int world_size,
                                             std::optional<std::uint64_t> directory);

// The parts that `rank` reads, from its own node wherever that has them. Later parts replace the
// tensors of earlier ones. Nothing if a part is missing.
std::optional<std::vector<HeldPart>> parts_to_read(const std::vector<HeldPart>& held,
                                                   const SnapshotFacts& snapshot, int rank,
                                                   int node);

// Each node keeps the copies of the node this many places before it. That is the nearest distance
// at which no pair shares a host, if there is one.
std::size_t distance_of_copies(const std::vector<std::string>& hosts);

}  // namespace ddplaunch
