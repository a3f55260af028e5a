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
  // Creates the directory, locks it, and removes unfinished checkpoints. Throws Error. It takes
  // the lock from an earlier attempt of the same job, whose rank 0 may be frozen or cut off.
  explicit DirectoryLock(std::filesystem::path directory, const std::string& job_uid = "",
                         int attempt = 0);

  // Unique to this lock. A rank that reads the same token is seeing the same directory.
  const std::string& token() const { return token_; }
  // Throws FileError.
  static std::string token_in(const std::filesystem::path& directory);

  proto::CheckpointName name_for(const proto::Manifest& manifest) const;

  // The ranks write their files to a staging directory, which readers ignore.
  static std::string staging_name(const std::string& token, std::int64_t number);
  // Creates it, and returns its name. That is `name` itself where directories cannot be renamed.
  std::string begin(const std::string& staging, const proto::CheckpointName& name) const;
  void discard(const std::string& staging) const;
  // Turns a staging directory into a checkpoint atomically. Returns when that is on disk.
  void commit(const std::string& staging, const proto::CheckpointName& name,
              const proto::Manifest& manifest) const;
  // Keeps `keep` checkpoints up to `newest`. The last finite one and damaged ones are kept too.
  void remove_old(const proto::CheckpointName& newest, int keep,
                  const std::set<proto::CheckpointName>& damaged) const;

 private:
  void take_lock(const std::string& job_uid, int attempt);
  void remove_unfinished() const;
  bool can_rename_directories() const;
  void require_still_ours() const;
  std::filesystem::path incomplete_mark(const std::string& name) const;
  void mark_incomplete(const std::string& name) const;
  void remove(const std::string& name) const;

  std::filesystem::path directory_;
  FileDescriptor lock_;
  std::string token_;
  bool renames_ = true;
};

}  // namespace ddplaunch
