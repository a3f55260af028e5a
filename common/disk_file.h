#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "common/file_descriptor.h"

namespace ddplaunch {

// A regular file. Every failure throws an Error that names the path.
class DiskFile {
 public:
  static DiskFile open(const std::filesystem::path& path);
  // Fails if the file exists already.
  static DiskFile create(const std::filesystem::path& path);

  std::uint64_t size() const { return size_; }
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
