#include "worker/checkpoint/directory_lock.h"

#include <fcntl.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <sstream>
#include <utility>

#include "common/environment.h"
#include "common/files.h"
#include "common/log.h"
#include "common/random.h"
#include "worker/checkpoint/retention.h"

namespace ddplaunch {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLockName = ".lock";
constexpr std::string_view kStagingPrefix = ".unfinished-";
constexpr std::size_t kTokenChars = 16;
constexpr std::size_t kMaxLockBytes = 300;

// Rank 0 has made these names itself, so they cannot be late.
const Patience kBriefPatience{.for_access = std::chrono::milliseconds(500)};

// A checkpoint without a valid manifest is the worst. One that cannot be read throws FileError.
std::int64_t non_finite_in(const fs::path& checkpoint) try {
  return proto::read_manifest(checkpoint).non_finite.value_or(0);
} catch (const Error& error) {
  const auto* unread = dynamic_cast<const FileError*>(&error);
  if (unread != nullptr && !unread->is_missing()) throw;
  return std::numeric_limits<std::int64_t>::max();
}

// The second line of the lock names the job and its attempt. Nothing if that is another job.
std::optional<int> attempt_in_lock(const std::string& text, const std::string& job_uid) {
  std::istringstream second_line(text.substr(std::min(text.find('\n'), text.size())));
  std::string uid;
  int attempt = 0;
  return second_line >> uid >> attempt && uid == job_uid ? std::optional(attempt) : std::nullopt;
}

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
    retry({}, [&] { sync_directory(made.parent_path()); });
  }
}

}  // namespace

DirectoryLock::DirectoryLock(fs::path directory, const std::string& job_uid, int attempt)
    : directory_(std::move(directory)) {
  create_lastingly(directory_);
  take_lock(job_uid, attempt);
  remove_unfinished();
  renames_ = can_rename_directories();
}

void DirectoryLock::remove_unfinished() const {
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(directory_, error)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kStagingPrefix)) discard(name);
    if (!name.starts_with(proto::kIncompletePrefix)) continue;
    const std::string marked = name.substr(proto::kIncompletePrefix.size());
    if (proto::CheckpointName::parse(marked)) discard(marked);
  }
}

// Mounted object stores refuse that, each with an error of its own.
bool DirectoryLock::can_rename_directories() const {
  const std::string before = staging_name(token_, 0);
  const std::string after = before + "-renamed";
  std::error_code cannot_tell;
  std::error_code error;
  if (create_directory(directory_ / before, cannot_tell)) {
    rename(directory_ / before, directory_ / after, error);
  }
  discard(error ? before : after);
  return !error;
}

void DirectoryLock::take_lock(const std::string& job_uid, int attempt) {
  const fs::path path = directory_ / kLockName;
  const std::optional<int> other_attempt =
      attempt_in_lock(read_start_of(path, kMaxLockBytes), job_uid);
  if (other_attempt > attempt) {
    throw PeerError("the job has gone on without this node, and now saves to {} from other nodes.",
                    directory_.string());
  }
  // The other attempt then finds another token before it commits, and its staging directory is
  // gone.
  if (other_attempt && other_attempt < attempt) unlink(path.c_str());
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
      std::string holder = read_start_of(path, kMaxLockBytes);
      holder.erase(std::min(holder.find('\n'), holder.size()));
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
  const std::string text = fmt::format("{} (process {} on {})\n{} {}\n", token_, getpid(),
                                       host_name(), job_uid, attempt);
  if (pwrite(lock_.get(), text.data(), text.size(), 0) != std::ssize(text) ||
      ftruncate(lock_.get(), std::ssize(text)) != 0 || fsync(lock_.get()) != 0) {
    throw Error("cannot write {}: {}. Make room there.", path.string(), errno_text());
  }
}

std::string DirectoryLock::token_in(const fs::path& directory) {
  const DiskFile file = DiskFile::open(directory / kLockName);
  return file.read_at(0, std::min<std::size_t>(file.size(), kTokenChars));
}

std::string DirectoryLock::staging_name(const std::string& token, std::int64_t number) {
  return fmt::format("{}{}-{}", kStagingPrefix, token, number);
}

proto::CheckpointName DirectoryLock::name_for(const proto::Manifest& manifest) const {
  const auto series = manifest.best ? proto::Series::kBest : proto::Series::kSteps;
  return next_name(list_checkpoints(directory_, series), series, manifest.step);
}

fs::path DirectoryLock::incomplete_mark(const std::string& name) const {
  return directory_ / (std::string(proto::kIncompletePrefix) + name);
}

void DirectoryLock::mark_incomplete(const std::string& name) const {
  retry({}, [&] {
    DiskFile::create(incomplete_mark(name)).sync();
    sync_directory(directory_);
  });
}

// A file server may give the lock to another job if it has not heard from this client.
void DirectoryLock::require_still_ours() const {
  std::string found;
  try {
    retry(kBriefPatience, [&] { found = token_in(directory_); });
  } catch (const FileError& error) {
    if (!error.is_missing()) throw;
  }
  if (found == token_) return;
  throw Error("another job has taken over {}, or its {} has been removed.", directory_.string(),
              kLockName);
}

std::string DirectoryLock::begin(const std::string& staging,
                                 const proto::CheckpointName& name) const {
  require_still_ours();
  if (!renames_) mark_incomplete(name.text());
  std::string made = renames_ ? staging : name.text();
  retry(kBriefPatience, [&] {
    std::error_code error;
    create_directory(directory_ / made, error);
    if (error) throw FileError("write to", directory_, error.value());
  });
  return made;
}

void DirectoryLock::discard(const std::string& staging) const {
  std::error_code left_for_the_next_job;
  remove_all(directory_ / staging, left_for_the_next_job);
  if (!left_for_the_next_job && !staging.starts_with(kStagingPrefix)) {
    fs::remove(incomplete_mark(staging), left_for_the_next_job);
  }
}

void DirectoryLock::commit(const std::string& staging, const proto::CheckpointName& name,
                           const proto::Manifest& manifest) const {
  require_still_ours();
  retry(kBriefPatience, [&] {
    DiskFile file = DiskFile::create(directory_ / staging / proto::kManifestName);
    file.append(encode_manifest(manifest));
    file.sync();
    sync_directory(directory_ / staging);
  });
  retry(kBriefPatience, [&] {
    std::error_code error;
    std::error_code unknown;
    if (!renames_) {
      fs::remove(incomplete_mark(staging), error);
    } else if (exists(directory_ / staging, unknown) ||
               !exists(directory_ / name.text(), unknown)) {
      // A server may report an error for a rename that it has carried out.
      rename(directory_ / staging, directory_ / name.text(), error);
    }
    if (error) throw FileError("write to", directory_, error.value());
  });
  retry(kBriefPatience, [&] { sync_directory(directory_); });
}

// A half-removed checkpoint must never look like a checkpoint.
void DirectoryLock::remove(const std::string& name) const {
  if (!renames_) {
    mark_incomplete(name);
    discard(name);
    return;
  }
  const std::string doomed = std::string(kStagingPrefix) + name;
  std::error_code error;
  rename(directory_ / name, directory_ / doomed, error);
  if (error) throw FileError("remove", directory_ / name, error.value());
  discard(doomed);
}

void DirectoryLock::remove_old(const proto::CheckpointName& newest, int keep,
                               const std::set<proto::CheckpointName>& damaged) const try {
  std::vector<proto::CheckpointName> names = list_checkpoints(directory_, newest.series);
  std::erase_if(names, [&](const auto& name) { return name > newest || damaged.contains(name); });
  if (std::ssize(names) <= keep) return;
  require_still_ours();
  std::vector<std::int64_t> non_finite;
  non_finite.reserve(names.size());
  for (const auto& name : names) {
    // Nothing is better than a finite checkpoint, so the older ones need not be read.
    const bool has_finite = std::ranges::count(non_finite, 0) > 0;
    non_finite.push_back(has_finite ? 0 : non_finite_in(directory_ / name.text()));
  }
  for (const std::size_t index :
       checkpoints_to_remove(non_finite, static_cast<std::size_t>(keep))) {
    try {
      remove(names[index].text());
    } catch (const FileError& error) {
      log_warning(error.what());
    }
  }
} catch (const Error& error) {
  log_warning(fmt::format("{} No old checkpoint was removed.", error.what()));
}

}  // namespace ddplaunch
