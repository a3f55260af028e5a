#include "worker/checkpoint/directory_lock.h"

#include <fcntl.h>

#include <utility>

#include "common/environment.h"
#include "common/files.h"
#include "common/log.h"
#include "common/random.h"

namespace ddplaunch {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLockName = ".lock";
constexpr std::string_view kStagingPrefix = ".unfinished-";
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

DirectoryLock::DirectoryLock(fs::path directory) : directory_(std::move(directory)) {
  create_lastingly(directory_);
  take_lock();
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(directory_, error)) {
    if (entry.path().filename().string().starts_with(kStagingPrefix)) remove_all(entry, error);
  }
}

void DirectoryLock::take_lock() {
  const fs::path path = directory_ / kLockName;
  lock_ = FileDescriptor(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock_) {
    throw Error(kExitUsage,
                "cannot write to {}: {}. Choose another directory, or open this one with "
                "{{.read_only = true}}.",
                directory_.string(), errno_text());
  }
  // The kernel releases the lock when this process ends, however it ends.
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

std::string DirectoryLock::token_in(const fs::path& directory) {
  return read_start_of(directory / kLockName, kTokenChars);
}

std::string DirectoryLock::staging_name(const std::string& token, std::int64_t number) {
  return fmt::format("{}{}-{}", kStagingPrefix, token, number);
}

void DirectoryLock::begin(const std::string& staging) const {
  std::error_code error;
  create_directory(directory_ / staging, error);
  if (error) throw Error("cannot write to {}: {}.", directory_.string(), error.message());
}

void DirectoryLock::discard(const std::string& staging) const {
  std::error_code left_for_the_next_job;
  remove_all(directory_ / staging, left_for_the_next_job);
}

proto::CheckpointName DirectoryLock::commit(const std::string& staging,
                                            const proto::Manifest& manifest) const {
  // A file server may give the lock to another job if it has not heard from this client.
  if (token_in(directory_) != token_) {
    throw Error("another job has taken over {}, or its {} has been removed.", directory_.string(),
                kLockName);
  }
  DiskFile file = DiskFile::create(directory_ / staging / proto::kManifestName);
  file.append(encode_manifest(manifest));
  file.sync();
  sync_directory(directory_ / staging);

  const auto series = manifest.best ? proto::Series::kBest : proto::Series::kSteps;
  const auto name = next_name(list_checkpoints(directory_, series), series, manifest.step);
  std::error_code error;
  rename(directory_ / staging, directory_ / name.text(), error);
  if (error) throw Error("cannot write to {}: {}.", directory_.string(), error.message());
  sync_directory(directory_);
  return name;
}

void DirectoryLock::remove_old(const proto::CheckpointName& newest, int keep,
                               const std::set<proto::CheckpointName>& damaged) const {
  for (const proto::CheckpointName& name : list_checkpoints(directory_, newest.series)) {
    if (name > newest || damaged.contains(name) || keep-- > 0) continue;
    // The rename comes first, so that a half-removed checkpoint never has a checkpoint's name.
    const std::string doomed = std::string(kStagingPrefix) + name.text();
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
