#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "worker/checkpoint/writer.h"
#include "worker/formats/stored_tensor.h"

namespace ddplaunch {

// An intact checkpoint, as one rank sees it.
struct FoundCheckpoint {
  std::filesystem::path path;
  std::int64_t step = 0;
  int world_size = 1;
  std::int64_t non_finite = 0;
  bool rank_is_new = false;
  std::chrono::milliseconds since_save{};  // Of a snapshot: the age of the newest save at its time.
  StoredTensors tensors{};  // This rank's own tensors replace shared ones with the same key.
};

// The checkpoints in one directory. It knows about files, and not about what their tensors mean.
class CheckpointStore {
 public:
  // Collective. Unless `read_only`, it creates the directory and locks it against other jobs.
  CheckpointStore(const ProcessGroup& group, const RankInfo& info, const StatusReporter& status,
                  const std::filesystem::path& directory, bool read_only);

  const std::filesystem::path& directory() const { return directory_; }
  // Null if the store is read-only. A write may outlast the store.
  const std::shared_ptr<Writer>& writer() const { return writer_; }

  // These are collective.
  bool is_empty() const;
  // The ranks divide the work of verifying every byte. A damaged checkpoint gets a warning, and is
  // skipped from then on. One that cannot be read is an Error, as it may be whole. Those
  // before `lowest_number` are not looked at.
  std::optional<FoundCheckpoint> newest_intact(proto::Series series,
                                               std::int64_t lowest_number = 0);
  // Returns when the tensors have been copied. Only `keep` checkpoints of the series then stay.
  void start_write(const RankFiles& files, const proto::Manifest& manifest, int keep,
                   std::function<void()> on_disk);

  bool has_found_damage(proto::Series series) const;

 private:
  void lock_directory(const RankInfo& info);
  // As rank 0 sees them, newest first.
  std::vector<proto::CheckpointName> list(proto::Series series) const;
  std::optional<std::string> find_damage_in_listing(const std::filesystem::path& checkpoint) const;
  // Collective. Returns what is wrong, unless it has set `found`.
  std::optional<std::string> try_to_open(const std::filesystem::path& checkpoint,
                                         std::optional<FoundCheckpoint>& found) const;
  FoundCheckpoint open(const std::filesystem::path& checkpoint) const;

  const ProcessGroup& group_;
  const StatusReporter& status_;
  std::filesystem::path directory_;
  Patience patience_;
  std::shared_ptr<const DirectoryLock> lock_;  // Only rank 0 has one.
  std::shared_ptr<Writer> writer_;
  std::set<proto::CheckpointName> damaged_;
};

}  // namespace ddplaunch
