#include "worker/checkpoint/store.h"

#include <unistd.h>

#include <algorithm>
#include <ranges>

#include "common/log.h"
#include "worker/comm/collectives.h"
#include "worker/formats/frozen.h"
#include "worker/formats/safetensors_file.h"
#include "worker/formats/shards.h"

namespace ddplaunch {

namespace {

// An NFS client may cache what a directory holds for a minute.
constexpr std::chrono::seconds kPatienceOnOtherHosts(65);
constexpr std::chrono::seconds kPatienceOnFirstHost(2);

// Collective.
Patience patience_with(const std::filesystem::path& directory, const ProcessGroup& group,
                       const StatusReporter& status) {
  const bool is_with_main = broadcast(group, host_name(), 0, "ctx.checkpoints") == host_name();
  return {.for_access = is_with_main ? kPatienceOnFirstHost : kPatienceOnOtherHosts,
          .between_tries = [directory, &status] {
            status.heartbeat();
            // Opening a directory makes NFS ask its server again.
            std::error_code ignored;
            for (const auto& path : {directory.parent_path(), directory}) {
              const std::filesystem::directory_iterator opened(path, ignored);
            }
          }};
}

// False if `is_there` stays false, or keeps throwing FileError.
bool appears(const Patience& patience, const std::function<bool()>& is_there) try {
  retry(patience, [&] {
    if (!is_there()) throw FileError("find", {}, ENOENT);
  });
  return true;
} catch (const FileError&) {
  return false;
}

Error unreadable(const FileError& error, int rank) {
  return Error(
      "rank {} {} The checkpoint may be whole, so an older one is not used instead. Check the file "
      "system and its permissions, and run the job again.",
      rank, error.what());
}

}  // namespace

CheckpointStore::CheckpointStore(const ProcessGroup& group, const RankInfo& info,
                                 const StatusReporter& status,
                                 const std::filesystem::path& directory, bool read_only)
    : group_(group),
      status_(status),
      directory_(absolute(directory)),  // The trainer may chdir.
      patience_(patience_with(directory_, group, status)) {
  if (!read_only) {
    lock_directory(info);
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

void CheckpointStore::lock_directory(const RankInfo& info) {
  fail_together(group_, [&] {
    if (group_.rank() == 0) {
      lock_ = std::make_shared<DirectoryLock>(directory_, info.job_uid, info.restart_count);
    }
  });
  const std::string token = all_gather(group_, lock_ ? lock_->token() : "")[0];
  fail_together(group_, [&] {
    const auto is_same = [&] { return DirectoryLock::token_in(directory_) == token; };
    if (appears(patience_, is_same) && access(directory_.c_str(), W_OK) == 0) return;
    throw Error(kExitUsage,
                "to rank {} on {}, {} is not the directory that rank 0 has, or not one to write "
                "to. Checkpoints need one directory, on a file system that all nodes share.",
                group_.rank(), host_name(), directory_.string());
  });
  writer_ = std::make_shared<Writer>(group_, status_, directory_, token, patience_);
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

std::optional<FoundCheckpoint> CheckpointStore::newest_intact(proto::Series series,
                                                              std::int64_t lowest_number) {
  for (const proto::CheckpointName& name : list(series)) {
    if (damaged_.contains(name) || name.number < lowest_number) continue;
    const std::filesystem::path checkpoint = directory_ / name.text();
    std::optional<FoundCheckpoint> found;
    const auto damage = try_to_open(checkpoint, found);
    if (!damage) return found;
    damaged_.insert(name);
    if (group_.rank() != 0) continue;
    log_warning(
        fmt::format("{} is damaged, and is left as it is: {}", checkpoint.string(), *damage));
  }
  return std::nullopt;
}

bool CheckpointStore::has_found_damage(proto::Series series) const {
  return std::ranges::count(damaged_, series, &proto::CheckpointName::series) > 0;
}

// Collective. Rank 0 has listed the checkpoint, so only rank 0 can tell that a file is missing.
std::optional<std::string> CheckpointStore::find_damage_in_listing(
    const std::filesystem::path& checkpoint) const {
  std::optional<std::string> damage;
  fail_together(group_, [&] {
    if (group_.rank() != 0) return;
    try {
      retry({.for_access = std::chrono::milliseconds(500)}, [&] {
        for (const auto& file : proto::read_manifest(checkpoint).files) {
          verify_size(checkpoint, file);
        }
      });
    } catch (const proto::NewerFormat& error) {
      throw Error(kExitUsage, "cannot restore {}: {} Use the ddplaunch that wrote it.",
                  checkpoint.string(), error.what());
    } catch (const FileError& error) {
      if (!error.is_missing()) throw unreadable(error, 0);
      damage = error.what();
    } catch (const Error& error) {
      damage = error.what();
    }
  });
  return all_gather_object(group_, damage)[0];
}

std::optional<std::string> CheckpointStore::try_to_open(
    const std::filesystem::path& checkpoint, std::optional<FoundCheckpoint>& found) const {
  if (auto damage = find_damage_in_listing(checkpoint)) return damage;
  std::optional<std::string> damage;
  const auto failed_read = first_error(group_, [&] {
    for (int reading = 0; reading < 2 && !found; ++reading) {  // A cache may have given old bytes.
      try {
        retry(patience_, [&] { found = open(checkpoint); });
        damage.reset();
      } catch (const FileError& error) {
        throw unreadable(error, group_.rank());
      } catch (const Error& error) {
        damage = error.what();
      }
    }
  });
  for (const auto& of_rank : all_gather_object(group_, damage)) {
    if (of_rank) return of_rank;
  }
  if (!failed_read) return std::nullopt;
  // The job that writes here may have removed it meanwhile.
  if (auto gone = find_damage_in_listing(checkpoint)) return gone;
  throw Error(*failed_read);
}

FoundCheckpoint CheckpointStore::open(const std::filesystem::path& checkpoint) const {
  const proto::Manifest manifest = proto::read_manifest(checkpoint);
  // The shared files are the large ones. They come first, so that they go to different ranks.
  std::vector<proto::StoredFile> files = manifest.files;
  std::ranges::sort(files, std::greater(), &proto::StoredFile::name);
  for (auto index = static_cast<std::size_t>(group_.rank()); index < files.size();
       index += static_cast<std::size_t>(group_.size())) {
    verify_file(checkpoint, files[index], [&] { status_.heartbeat(); });
  }

  FoundCheckpoint found{.path = checkpoint,
                        .step = manifest.step,
                        .world_size = manifest.world_size,
                        .non_finite = manifest.non_finite.value_or(0)};
  const std::string own = proto::file_name_for(proto::kRankFiles, group_.rank());
  found.rank_is_new =
      group_.rank() > 0 && std::ranges::count(files, own, &proto::StoredFile::name) == 0;
  for (const proto::StoredFile& file : files | std::views::reverse) {
    if (file.name != own && !file.name.starts_with(proto::kSharedFiles)) continue;
    try {
      found.tensors.merge(open_safetensors(checkpoint / file.name));
    } catch (const FileError&) {
      throw;
    } catch (const Error& error) {
      throw Error("{}: {}", file.name, error.what());
    }
  }
  join_shards(found.tensors);
  unpack_frozen(found.tensors);
  return found;
}

}  // namespace ddplaunch
