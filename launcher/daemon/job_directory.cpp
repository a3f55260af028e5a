#include "launcher/daemon/job_directory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <random>

#include "common/error.h"
#include "common/files.h"

namespace ddplaunch {
namespace {

namespace fs = std::filesystem;

constexpr const char* kStateVariable = "DDPLAUNCH_STATE_DIR";
constexpr std::size_t kIdDigits = 8;

// Not TMPDIR, which a scheduler sets per job, and not XDG_RUNTIME_DIR, which is removed at logout.
fs::path state_directory(const Variables& environment) {
  const fs::path path = fs::absolute(find_variable(environment, kStateVariable).value_or("/tmp")) /
                        fmt::format("ddplaunch-{}", geteuid());
  std::error_code shown_below;
  fs::create_directories(path.parent_path(), shown_below);
  struct stat found{};
  if ((mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) || lstat(path.c_str(), &found) != 0) {
    throw Error(kExitLauncherFailed,
                "cannot make {}: {}. Set {} to a folder that you can write to.", path.string(),
                errno_text(), kStateVariable);
  }
  if (!S_ISDIR(found.st_mode) || found.st_uid != geteuid() || (found.st_mode & 0077U) != 0) {
    throw Error(kExitLauncherFailed,
                "{} is not a folder that only you can open. Remove it, or set {} to another.",
                path.string(), kStateVariable);
  }
  return path;
}

// Reaches the socket through the open folder, since a socket's path may have only 107 bytes.
template <class Call>
FileDescriptor on_socket(const FileDescriptor& folder, Call call) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  fmt::format_to(std::begin(address.sun_path), "/proc/self/fd/{}/socket", folder.get());
  FileDescriptor made(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const bool ok =
      made && call(made.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
  return ok ? std::move(made) : FileDescriptor();
}

}  // namespace

JobDirectory::JobDirectory(fs::path path)
    : path_(std::move(path)), folder_(open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {}

JobDirectory JobDirectory::create(const Variables& environment) {
  const fs::path parent = state_directory(environment);
  std::random_device random;
  while (true) {
    const fs::path path = parent / fmt::format("{:0{}x}", random(), kIdDigits);
    if (mkdir(path.c_str(), 0700) == 0) {
      JobDirectory made(path);
      flock(made.folder_.get(), LOCK_EX);
      return made;
    }
    if (errno != EEXIST) {
      throw Error(kExitLauncherFailed,
                  "cannot make a folder in {}: {}. Set {} to one that you can write to.",
                  parent.string(), errno_text(), kStateVariable);
    }
  }
}

std::vector<JobDirectory> JobDirectory::list(const Variables& environment) {
  std::vector<JobDirectory> found;
  for (const auto& entry : fs::directory_iterator(state_directory(environment))) {
    JobDirectory job(entry.path());
    if (!job.folder_ || job.id().size() != kIdDigits) continue;
    if (job.has_live_job() || fs::exists(job.path_ / "status.json")) {
      found.push_back(std::move(job));
    } else if (std::error_code gone; fs::exists(job.path_ / "socket", gone)) {
      job.close(/*detached=*/false);  // The front and the daemon were killed together.
    }
  }
  return found;
}

FileDescriptor JobDirectory::listen() const {
  FileDescriptor listener = on_socket(folder_, bind);
  if (listener && ::listen(listener.get(), SOMAXCONN) == 0) return listener;
  throw Error(kExitLauncherFailed,
              "cannot make a socket in {}: {}. Set {} to a folder on a local disk.", path_.string(),
              errno_text(), kStateVariable);
}

FileDescriptor JobDirectory::connect() const { return on_socket(folder_, ::connect); }

bool JobDirectory::has_live_job() const { return flock(folder_.get(), LOCK_SH | LOCK_NB) != 0; }
void JobDirectory::await_end_of_job() const { flock(folder_.get(), LOCK_SH); }

bool JobDirectory::save_status(const proto::JobStatus& status) const {
  return write_by_rename(path_ / "status.json", proto::encode_status(status));
}

std::optional<proto::JobStatus> JobDirectory::saved_status() const {
  return proto::decode_status(read_start_of(path_ / "status.json", std::size_t{16} << 20U));
}

void JobDirectory::close(bool detached) const {
  std::error_code already_gone;
  fs::remove_all(detached ? path_ / "socket" : path_, already_gone);
}

}  // namespace ddplaunch
