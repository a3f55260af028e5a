// Preloaded into a job, this logs what its writing threads do under $DISK_DIR. With
// DISK_FAULT="1 5 kill", rank 1 dies just before the fifth of those calls. With "full", that call
// and all that would need room after it fail, with "slow" each takes a while, and with "stall" it
// never returns. With "stale" or "eio", only that call fails. With "no_renames", no directory can
// be renamed, and the rank dies before that call unless its number is 0.
//
// These faults take the number 0, and hit any thread. With "late", each file is missing when it is
// first opened. With "unreadable_once", each file of tensors refuses its first opening and its
// first read, and with "forbidden" every opening. With "room_for_3", a fourth directory cannot be
// made.

#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <set>
#include <sstream>
#include <string>

namespace {

std::string path_of(int fd) {
  std::error_code none;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), none);
}

struct Order {
  Order() {
    const char* text = std::getenv("DISK_FAULT");
    std::istringstream(text != nullptr ? text : "") >> rank >> call >> fault;
  }

  std::string rank;
  int call = 0;
  std::string fault;
};

bool is_watched(const std::string& path) {
  const char* directory = std::getenv("DISK_DIR");
  return directory != nullptr && std::getenv("RANK") != nullptr && path.starts_with(directory);
}

bool has_fault(const char* fault, const std::string& path) {
  if (!is_watched(path)) return false;
  const Order order;
  return order.fault == fault && order.rank == std::getenv("RANK");
}

bool fail_with(int error) {
  dprintf(STDERR_FILENO, "fault!\n");
  errno = error;
  return true;
}

bool is_first(const std::string& event) {
  static std::mutex mutex;
  static std::set<std::string> seen;
  const std::scoped_lock lock(mutex);
  return seen.insert(event).second;
}

bool must_fail(const char* call, const std::string& path, bool needs_room = true) {
  if (!is_watched(path) || gettid() == getpid()) return false;
  static std::atomic<int> calls = 0;
  const int number = ++calls;
  const char* own_rank = std::getenv("RANK");
  dprintf(STDERR_FILENO, "disk: %s %s .%s\n", own_rank, call,
          path.substr(std::string(std::getenv("DISK_DIR")).size()).c_str());

  const auto [rank, first, fault] = Order();
  if (rank != own_rank || first == 0 || number < first) return false;
  if (fault == "kill" || fault == "no_renames") kill(getpid(), SIGKILL);
  while (fault == "stall") pause();
  if (fault == "slow") usleep(100'000);
  if (fault == "stale" || fault == "eio") {
    return number == first && fail_with(fault == "eio" ? EIO : ESTALE);
  }
  errno = ENOSPC;
  return needs_room && fault == "full";
}

bool cannot_open(const std::string& path) {
  if (has_fault("late", path) && is_first(path)) return fail_with(ENOENT);
  if (!path.ends_with(".safetensors") || path.find(".unfinished") != std::string::npos) {
    return false;
  }
  return (has_fault("forbidden", path) || (has_fault("unreadable_once", path) && is_first(path))) &&
         fail_with(EACCES);
}

bool has_no_room(const std::filesystem::path& path) {
  if (!has_fault("room_for_3", path) || gettid() == getpid()) return false;
  const std::filesystem::directory_iterator entries(path.parent_path());
  return std::distance(entries, {}) > 3 && fail_with(ENOSPC);  // One of them is the lock.
}

template <class Result, class... Arguments>
Result real(const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility push(default)
extern "C" {

ssize_t write(int fd, const void* bytes, size_t size) {
  return must_fail("write", path_of(fd)) ? -1 : real<ssize_t>("write", fd, bytes, size);
}

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = va_arg(rest, mode_t);
  va_end(rest);
  return cannot_open(path) ? -1 : real<int>("open", path, flags, mode);
}

ssize_t pread(int fd, void* bytes, size_t size, off_t offset) {
  const std::string path = path_of(fd);
  if (has_fault("unreadable_once", path) && is_first("read " + path) && fail_with(EIO)) return -1;
  return real<ssize_t>("pread", fd, bytes, size, offset);
}

int fsync(int fd) { return must_fail("fsync", path_of(fd)) ? -1 : real<int>("fsync", fd); }

int mkdir(const char* path, mode_t mode) noexcept {
  return has_no_room(path) || must_fail("mkdir", path) ? -1 : real<int>("mkdir", path, mode);
}

int rename(const char* from, const char* to) noexcept {
  if (has_fault("no_renames", from) && std::filesystem::is_directory(from) && fail_with(ENOSYS)) {
    return -1;
  }
  return must_fail("rename", to) ? -1 : real<int>("rename", from, to);
}

int unlinkat(int fd, const char* name, int flags) noexcept {
  must_fail("unlink", path_of(fd) + '/' + name, /*needs_room=*/false);
  return real<int>("unlinkat", fd, name, flags);
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
