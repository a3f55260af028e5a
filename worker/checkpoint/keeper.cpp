#include "worker/checkpoint/keeper.h"

#include <fcntl.h>

#include <utility>

#include "common/disk_file.h"
#include "common/environment.h"
#include "common/files.h"
#include "common/log.h"
#include "common/random.h"

namespace ddplaunch {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLockName = ".lock";
constexpr std::string_view kDraftPrefix = ".unfinished-";
constexpr std::size_t kTokenChars = 16;

void create_lastingly(const fs::path& directory) {
  std::error_code error;
  fs::path existing = directory;
  while (!exists(existing, error) && existing.has_relative_path()) {
    existing = existing.parent_path();
  }
  create_directories(directory, error);
  if (error) {
    throw Error(kExitUsage, "cannot create {} for checkpoints: {}. Choose another directory.",
                directory.string(), error.message());
  }
  for (fs::path made = directory; made != existing; made = made.parent_path()) {
    sync_directory(made.parent_path());
  }
}

}  // namespace

Keeper::Keeper(fs::path directory) : directory_(std::move(directory)) {
  create_lastingly(directory_);
  take_lock();
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(directory_, error)) {
    if (entry.path().filename().string().starts_with(kDraftPrefix)) remove_all(entry, error);
  }
}

void Keeper::take_lock() {
  const fs::path path = directory_ / kLockName;
  lock_ = FileDescriptor(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock_) {
    throw Error(kExitUsage,
                "cannot write to {}: {}. Choose another directory, or open this one with "
                "{{.read_only = true}}.",
                directory_.string(), errno_text());
  }
  // The kernel drops it when we die, however that happens.
  struct flock whole{};
  whole.l_type = F_WRLCK;
  if (fcntl(lock_.get(), F_OFD_SETLK, &whole) != 0) {
    if (errno == EAGAIN || errno == EACCES) {
      const std::string holder = read_start_of(path, 200);
      throw Error(
          "another job{} saves its checkpoints to {}. Wait for its end, choose another directory, "
          "or open this one with {{.read_only = true}}.",
          holder.substr(std::min(holder.size(), kTokenChars)), directory_.string());
    }
    log_warning(fmt::format(
        "cannot lock {}: {}. If another job starts there, this one will fail at its next save.",
        directory_.string(), errno_text()));
  }
  token_ = random_id();
  const std::string text = fmt::format("{} (process {} on {})", token_, getpid(), host_name());
  if (pwrite(lock_.get(), text.data(), text.size(), 0) != std::ssize(text) ||
      ftruncate(lock_.get(), std::ssize(text)) != 0 || fsync(lock_.get()) != 0) {
    throw Error("cannot write {}: {}. Make room there.", path.string(), errno_text());
  }
}

std::string Keeper::token_in(const fs::path& directory) {
  return read_start_of(directory / kLockName, kTokenChars);
}

std::string Keeper::draft_name(const std::string& token, std::int64_t number) {
  return fmt::format("{}{}-{}", kDraftPrefix, token, number);
}

void Keeper::begin(const std::string& draft) const {
  std::error_code error;
  create_directory(directory_ / draft, error);
  if (error) throw Error("cannot write to {}: {}.", directory_.string(), error.message());
}

void Keeper::discard(const std::string& draft) const {
  std::error_code left_for_the_next_job;
  remove_all(directory_ / draft, left_for_the_next_job);
}

proto::CheckpointName Keeper::commit(const std::string& draft,
                                     const proto::Manifest& manifest) const {
  // A file server gives away the lock of a client that it has not heard from.
  if (token_in(directory_) != token_) {
    throw Error("another job has taken over {}, or its {} has been removed.", directory_.string(),
                kLockName);
  }
  DiskFile file = DiskFile::create(directory_ / draft / proto::kManifestName);
  file.append(encode_manifest(manifest));
  file.sync();
  sync_directory(directory_ / draft);

  const auto series = manifest.best ? proto::Series::kBest : proto::Series::kSteps;
  const auto name = next_name(list_checkpoints(directory_, series), series, manifest.step);
  std::error_code error;
  rename(directory_ / draft, directory_ / name.text(), error);
  if (error) throw Error("cannot write to {}: {}.", directory_.string(), error.message());
  sync_directory(directory_);
  return name;
}

void Keeper::remove_old(const proto::CheckpointName& newest, int keep,
                        const std::set<proto::CheckpointName>& damaged) const {
  for (const proto::CheckpointName& name : list_checkpoints(directory_, newest.series)) {
    if (name > newest || damaged.contains(name) || keep-- > 0) continue;
    // Renamed first, so that no half of a checkpoint ever has a checkpoint's name.
    const std::string doomed = std::string(kDraftPrefix) + name.text();
    std::error_code error;
    rename(directory_ / name.text(), directory_ / doomed, error);
    if (error) {
      log_warning(fmt::format("cannot remove {}: {}.", (directory_ / name.text()).string(),
                              error.message()));
    }
    discard(doomed);
  }
}

}  // namespace ddplaunch
