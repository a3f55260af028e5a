#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "common/file_descriptor.h"
#include "proto/checkpoint_listing.h"
#include "proto/manifest.h"

namespace ddplaunch {

// The exclusive right to add checkpoints to a directory, and to remove them. Rank 0 holds it.
class DirectoryLock {
 public:
  // Creates the directory, locks it, and removes unfinished checkpoints. Throws Error.
  explicit DirectoryLock(std::filesystem::path directory);

  // Unique to this lock. A rank that reads the same token is seeing the same directory.
  const std::string& token() const { return token_; }
  static std::string token_in(const std::filesystem::path& directory);

  // The ranks write their files to a staging directory, which readers ignore.
  static std::string staging_name(const std::string& token, std::int64_t number);
  void begin(const std::string& staging) const;
  void discard(const std::string& staging) const;
  // Turns a staging directory into a checkpoint atomically. Returns when that is on disk.
  proto::CheckpointName commit(const std::string& staging, const proto::Manifest& manifest) const;
  // Keeps `keep` checkpoints up to `newest`. Damaged ones are kept too, and are not counted.
  void remove_old(const proto::CheckpointName& newest, int keep,
                  const std::set<proto::CheckpointName>& damaged) const;

 private:
  void take_lock();

  std::filesystem::path directory_;
  FileDescriptor lock_;
  std::string token_;
};

}  // namespace ddplaunch
