#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "proto/checkpoint_listing.h"
#include "proto/manifest.h"
#include "worker/comm/group.h"
#include "worker/formats/stored_tensor.h"

namespace ddplaunch {

// A whole checkpoint, as one rank sees it.
struct FoundCheckpoint {
  std::filesystem::path path;
  int world_size = 1;
  bool rank_is_new = false;
  StoredTensors tensors{};  // The shared ones, and over them this rank's own.
};

// Finds the checkpoints in a directory that can be trusted. Its calls are collective.
class Finder {
 public:
  Finder(const Group& group, std::filesystem::path directory)
      : group_(group), directory_(std::move(directory)) {}

  // As rank 0 sees them, newest first.
  std::vector<proto::CheckpointName> list(proto::Series series) const;
  // The ranks share the reading of every byte. Each damaged one is named, and passed over.
  std::optional<FoundCheckpoint> newest_whole(proto::Series series);

  bool has_found_damage(proto::Series series) const;
  const std::set<proto::CheckpointName>& damaged() const { return damaged_; }

 private:
  FoundCheckpoint open(const std::filesystem::path& checkpoint) const;

  const Group& group_;
  std::filesystem::path directory_;
  std::set<proto::CheckpointName> damaged_;
};

}  // namespace ddplaunch
