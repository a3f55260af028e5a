#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "common/file_descriptor.h"
#include "proto/checkpoint_listing.h"
#include "proto/manifest.h"

namespace ddplaunch {

// The one process that may add checkpoints to a directory, or remove them. That is a job's rank 0.
class Keeper {
 public:
  // Creates the directory, locks it, and clears away unfinished work. Throws Error.
  explicit Keeper(std::filesystem::path directory);

  // Another for each Keeper. A rank that reads it from its own directory sees the Keeper's.
  const std::string& token() const { return token_; }
  static std::string token_in(const std::filesystem::path& directory);

  // A directory that no reader looks into, for the ranks to write their files to.
  static std::string draft_name(const std::string& token, std::int64_t number);
  void begin(const std::string& draft) const;
  void discard(const std::string& draft) const;
  // Makes a draft a checkpoint, in one step, and returns when that is on disk.
  proto::CheckpointName commit(const std::string& draft, const proto::Manifest& manifest) const;
  // Leaves `keep` of those up to `newest`, not counting the damaged ones, which stay as well.
  void remove_old(const proto::CheckpointName& newest, int keep,
                  const std::set<proto::CheckpointName>& damaged) const;

 private:
  void take_lock();

  std::filesystem::path directory_;
  FileDescriptor lock_;
  std::string token_;
};

}  // namespace ddplaunch
