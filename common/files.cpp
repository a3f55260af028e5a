#include "common/files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <thread>
#include <utility>

namespace ddplaunch {
namespace {

constexpr std::chrono::seconds kPatienceForFaults(3);

std::chrono::milliseconds patience_for(int error, const Patience& patience) {
  if (error == ENOENT || error == EACCES) return patience.for_access;
  const std::array passing{EIO,   ESTALE,   ETIMEDOUT,  EAGAIN,   EINTR,
                           EBUSY, ENOTCONN, ECONNRESET, EREMOTEIO};
  return std::ranges::count(passing, error) > 0
             ? std::max<std::chrono::milliseconds>(kPatienceForFaults, patience.for_access)
             : std::chrono::milliseconds();
}

}  // namespace

FileError::FileError(std::string_view verb, const std::filesystem::path& path, int its_number)
    : Error("cannot {} {}: {}.", verb, path.string(), std::generic_category().message(its_number)),
      number(its_number) {}

void retry(const Patience& patience, const std::function<void()>& work) {
  using std::chrono::milliseconds;
  for (milliseconds waited{}, pause(10);;
       waited += pause, pause = std::min(2 * pause, milliseconds(1000))) {
    try {
      work();
      return;
    } catch (const FileError& error) {
      if (waited >= patience_for(error.number, patience)) throw;
    }
    std::this_thread::sleep_for(pause);
    if (patience.between_tries) patience.between_tries();
  }
}

bool write_by_rename(const std::filesystem::path& path, std::string_view content) {
  const std::filesystem::path staging = path.string() + ".part";
  if (!(std::ofstream(staging, std::ios::binary) << content << std::flush)) return false;
  std::error_code error;
  std::filesystem::rename(staging, path, error);
  return !error;
}

std::string read_start_of(const std::filesystem::path& path, std::size_t max_bytes) {
  std::error_code error;
  const std::size_t size = std::filesystem::file_size(path, error);
  if (error) return {};
  std::string content(std::min(size, max_bytes), '\0');
  std::ifstream(path, std::ios::binary).read(content.data(), std::ssize(content));
  return content;
}

DiskFile::DiskFile(std::filesystem::path path, FileDescriptor fd, std::uint64_t size)
    : path_(std::move(path)), fd_(std::move(fd)), size_(size) {}

DiskFile DiskFile::open(const std::filesystem::path& path) {
  FileDescriptor fd;
  struct stat info{};
  retry({}, [&] {
    // Without O_NONBLOCK, opening a named pipe would block.
    fd = FileDescriptor(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (!fd || fstat(fd.get(), &info) != 0) throw FileError("read", path);
  });
  if (!S_ISREG(info.st_mode)) throw Error("{} is not a regular file.", path.string());
  return {path, std::move(fd), static_cast<std::uint64_t>(info.st_size)};
}

DiskFile DiskFile::create(const std::filesystem::path& path) {
  FileDescriptor fd(::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!fd) throw FileError("write", path);
  return {path, std::move(fd), 0};
}

void DiskFile::read_at(std::uint64_t offset, std::span<char> into) const {
  FileDescriptor reopened;  // A stale handle never works again.
  const auto reopen = [&] {
    reopened = FileDescriptor(::open(path_.c_str(), O_RDONLY | O_CLOEXEC));
  };
  retry({.between_tries = reopen}, [&] {
    while (!into.empty()) {
      const ssize_t bytes = pread(reopened ? reopened.get() : fd_.get(), into.data(), into.size(),
                                  static_cast<off_t>(offset));
      if (bytes == 0) throw Error("{} is cut short after {} bytes.", path_.string(), size_);
      if (bytes < 0) throw FileError("read", path_);
      offset += static_cast<std::uint64_t>(bytes);
      into = into.subspan(static_cast<std::size_t>(bytes));
    }
  });
}

std::string DiskFile::read_at(std::uint64_t offset, std::size_t bytes) const {
  std::string content(bytes, '\0');
  read_at(offset, content);
  return content;
}

void DiskFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(fd_.get(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) throw FileError("write", path_);
    if (written < 0) continue;
    size_ += static_cast<std::uint64_t>(written);
    bytes.remove_prefix(static_cast<std::size_t>(written));
  }
}

void DiskFile::sync() const {
  if (fsync(fd_.get()) != 0) throw FileError("write", path_);
}

void sync_directory(const std::filesystem::path& path) {
  const FileDescriptor fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network file systems do not support fsync on a directory, and return EINVAL.
  if (!fd || (fsync(fd.get()) != 0 && errno != EINVAL)) throw FileError("write", path);
}

}  // namespace ddplaunch
