#include "worker/checkpoint/store.h"

#include <unistd.h>

#include <algorithm>
#include <ranges>

#include "common/log.h"
#include "worker/comm/collectives.h"
#include "worker/formats/safetensors_file.h"
#include "worker/formats/shards.h"

namespace ddplaunch {

CheckpointStore::CheckpointStore(const ProcessGroup& group, const StatusReporter& status,
                                 const std::filesystem::path& directory, bool read_only)
    : group_(group), status_(status), directory_(absolute(directory)) {  // The trainer may chdir.
  if (!read_only) {
    lock_directory();
    return;
  }
  fail_together(group, [&] {
    std::error_code ignored;
    if (is_directory(directory_, ignored)) return;
    throw Error(kExitUsage,
                "rank {} on {} finds no directory {} to read checkpoints from. Check the path, and "
                "that all nodes share it.",
                group.rank(), host_name(), directory_.string());
  });
}

void CheckpointStore::lock_directory() {
  fail_together(group_, [&] {
    if (group_.rank() == 0) lock_ = std::make_shared<DirectoryLock>(directory_);
  });
  const std::string token = all_gather(group_, lock_ ? lock_->token() : "")[0];
  fail_together(group_, [&] {
    if (DirectoryLock::token_in(directory_) == token && access(directory_.c_str(), W_OK) == 0) {
      return;
    }
    throw Error(kExitUsage,
                "to rank {} on {}, {} is not the directory that rank 0 has, or not one to write "
                "to. Checkpoints need one directory, on a file system that all nodes share.",
                group_.rank(), host_name(), directory_.string());
  });
  writer_ = std::make_shared<Writer>(group_, status_, directory_, token);
}

std::vector<proto::CheckpointName> CheckpointStore::list(proto::Series series) const {
  std::vector<std::string> listed;
  fail_together(group_, [&] {
    if (group_.rank() != 0) return;
    for (const auto& name : list_checkpoints(directory_, series)) listed.push_back(name.text());
  });
  listed = all_gather_object(group_, listed)[0];
  std::vector<proto::CheckpointName> names;
  for (const std::string& text : listed) {
    if (const auto name = proto::CheckpointName::parse(text)) names.push_back(*name);
  }
  return names;
}

bool CheckpointStore::is_empty() const {
  return list(proto::Series::kSteps).empty() && list(proto::Series::kBest).empty();
}

void CheckpointStore::start_write(const RankFiles& files, const proto::Manifest& manifest, int keep,
                                  std::function<void()> on_disk) {
  writer_->start(files, {lock_, manifest, keep, damaged_, std::move(on_disk)});
}

std::optional<FoundCheckpoint> CheckpointStore::newest_intact(proto::Series series) {
  for (const proto::CheckpointName& name : list(series)) {
    if (damaged_.contains(name)) continue;
    const std::filesystem::path checkpoint = directory_ / name.text();
    std::optional<FoundCheckpoint> found;
    const auto error = first_error(group_, [&] { found = open(checkpoint); });
    if (!error) return found;
    if (error->exit_code() == kExitUsage) throw Error(*error);
    damaged_.insert(name);
    if (group_.rank() != 0) continue;
    log_warning(
        fmt::format("{} is damaged, and is left as it is: {}", checkpoint.string(), error->what()));
  }
  return std::nullopt;
}

bool CheckpointStore::has_found_damage(proto::Series series) const {
  return std::ranges::count(damaged_, series, &proto::CheckpointName::series) > 0;
}

FoundCheckpoint CheckpointStore::open(const std::filesystem::path& checkpoint) const try {
  const proto::Manifest manifest = proto::read_manifest(checkpoint);
  // The shared files are the large ones. They come first, so that they go to different ranks.
  std::vector<proto::StoredFile> files = manifest.files;
  std::ranges::sort(files, std::greater(), &proto::StoredFile::name);
  for (auto index = static_cast<std::size_t>(group_.rank()); index < files.size();
       index += static_cast<std::size_t>(group_.size())) {
    verify_file(checkpoint, files[index], [&] { status_.heartbeat(); });
  }

  FoundCheckpoint found{.path = checkpoint, .world_size = manifest.world_size};
  const std::string own = proto::file_name_for(proto::kRankFiles, group_.rank());
  found.rank_is_new =
      group_.rank() > 0 && std::ranges::count(files, own, &proto::StoredFile::name) == 0;
  for (const proto::StoredFile& file : files | std::views::reverse) {
    if (file.name != own && !file.name.starts_with(proto::kSharedFiles)) continue;
    try {
      found.tensors.merge(open_safetensors(checkpoint / file.name));
    } catch (const Error& error) {
      throw Error("{}: {}", file.name, error.what());
    }
  }
  join_shards(found.tensors);
  return found;
} catch (const proto::NewerFormat& error) {
  throw Error(kExitUsage, "cannot restore {}: {} Use the ddplaunch that wrote it.",
              checkpoint.string(), error.what());
}

}  // namespace ddplaunch
