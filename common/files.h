#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "common/error.h"
#include "common/file_descriptor.h"

namespace ddplaunch {

// An atomic write: a reader sees the old file or the complete new one. False on failure.
bool write_by_rename(const std::filesystem::path& path, std::string_view content);

// Reads at most `max_bytes` of a regular file. Empty if there is no such file.
std::string read_start_of(const std::filesystem::path& path, std::size_t max_bytes);

// Some editors put a byte order mark at the start of a text file.
inline std::string_view without_byte_order_mark(std::string_view text) {
  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  return text.substr(text.starts_with(kMark) ? kMark.size() : 0);
}

// A call to the file system has failed. That says nothing about the file's content.
class FileError : public Error {
 public:
  // As in FileError("read", path).
  FileError(std::string_view verb, const std::filesystem::path& path, int its_number = errno);

  bool is_missing() const { return number == ENOENT || number == ENOTDIR; }

  int number;
};

// How to wait for a shared file system, which may fail once or show a new name late.
struct Patience {
  // How long a missing or forbidden file may take to appear. Other errors get a few seconds.
  std::chrono::milliseconds for_access{};
  std::function<void()> between_tries{};
};

// Runs `work` again after a FileError that may pass. Throws the last one.
void retry(const Patience& patience, const std::function<void()>& work);

// A regular file. Every failure throws an Error that names the path. Reading tries again by itself.
class DiskFile {
 public:
  static DiskFile open(const std::filesystem::path& path);
  // Replaces any file of that name.
  static DiskFile create(const std::filesystem::path& path);

  std::uint64_t size() const { return size_; }
  int descriptor() const { return fd_.get(); }
  void read_at(std::uint64_t offset, std::span<char> into) const;
  std::string read_at(std::uint64_t offset, std::size_t bytes) const;

  void append(std::string_view bytes);
  // Returns when the content is on disk. The directory entry also needs sync_directory().
  void sync() const;

 private:
  DiskFile(std::filesystem::path path, FileDescriptor fd, std::uint64_t size);

  std::filesystem::path path_;
  FileDescriptor fd_;
  std::uint64_t size_;
};

void sync_directory(const std::filesystem::path& path);

}  // namespace ddplaunch
