// Preloaded into a job, this logs what its writing threads do under $DISK_DIR. With
// DISK_FAULT="1 5 kill", rank 1 dies just before the fifth of those calls. With "full", that call
// and all that would need room after it fail, with "slow" each takes a while, and with "stall" it
// never returns.

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <string>

namespace {

std::string path_of(int fd) {
  std::error_code none;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), none);
}

bool must_fail(const char* call, const std::string& path, bool needs_room = true) {
  const char* directory = std::getenv("DISK_DIR");
  const char* own_rank = std::getenv("RANK");
  if (directory == nullptr || own_rank == nullptr || !path.starts_with(directory) ||
      gettid() == getpid()) {
    return false;
  }
  static std::atomic<int> calls = 0;
  const int number = ++calls;
  dprintf(STDERR_FILENO, "disk: %s %s .%s\n", own_rank, call,
          path.substr(std::string(directory).size()).c_str());

  const char* order = std::getenv("DISK_FAULT");
  std::string rank;
  int first = 0;
  std::string fault;
  std::istringstream(order != nullptr ? order : "") >> rank >> first >> fault;
  if (rank != own_rank || number < first) return false;
  if (fault == "kill") kill(getpid(), SIGKILL);
  while (fault == "stall") pause();
  if (fault == "slow") usleep(100'000);
  errno = ENOSPC;
  return needs_room && fault == "full";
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

int fsync(int fd) { return must_fail("fsync", path_of(fd)) ? -1 : real<int>("fsync", fd); }

int mkdir(const char* path, mode_t mode) noexcept {
  return must_fail("mkdir", path) ? -1 : real<int>("mkdir", path, mode);
}

int rename(const char* from, const char* to) noexcept {
  return must_fail("rename", to) ? -1 : real<int>("rename", from, to);
}

int unlinkat(int fd, const char* name, int flags) noexcept {
  must_fail("unlink", path_of(fd) + '/' + name, /*needs_room=*/false);
  return real<int>("unlinkat", fd, name, flags);
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
