#include "worker/comm/shm_segment.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <filesystem>
#include <sstream>
#include <utility>

#include "common/error.h"
#include "common/random.h"

namespace ddplaunch {
namespace {

// Each rank locks one byte of the file. The kernel drops the lock when the process ends.
struct flock presence_lock(int rank) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

ShmSegment ShmSegment::create(std::size_t bytes, int rank) {
  std::string name = "ddplaunch-" + random_id();
  FileDescriptor file(memfd_create(name.c_str(), MFD_CLOEXEC));
  if (!file || ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    throw Error("cannot create {} bytes of shared memory: {}", bytes, errno_text());
  }
  return {std::move(file), std::move(name), bytes, rank};
}

ShmSegment ShmSegment::open(const std::string& address, std::size_t bytes, int rank) {
  std::string path;
  std::string name;
  std::istringstream(address) >> path >> name;
  // On another host, or in another PID namespace, the same path leads to some stranger's file.
  std::error_code unreadable;
  if (!std::filesystem::read_symlink(path, unreadable).string().starts_with("/memfd:" + name)) {
    throw Error("rank 0's memory is not at {}: the ranks may be in different containers", path);
  }
  FileDescriptor file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file) throw Error("cannot open rank 0's memory at {}: {}", path, errno_text());
  return {std::move(file), std::move(name), bytes, rank};
}

ShmSegment::ShmSegment(FileDescriptor file, std::string name, std::size_t bytes, int rank)
    : file_(std::move(file)), name_(std::move(name)), mapping_(nullptr, Unmap{bytes}) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (data == MAP_FAILED) throw Error("cannot map shared memory: {}", errno_text());
  mapping_.reset(static_cast<std::byte*>(data));
  auto lock = presence_lock(rank);
  if (fcntl(file_.get(), F_SETLK, &lock) != 0) {
    throw Error("cannot claim rank {} in shared memory: {}", rank, errno_text());
  }
}

std::string ShmSegment::address() const {
  return fmt::format("/proc/{}/fd/{} {}", getpid(), file_.get(), name_);
}

bool ShmSegment::is_present(int rank) const {
  auto lock = presence_lock(rank);
  return fcntl(file_.get(), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

void ShmSegment::Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

}  // namespace ddplaunch
