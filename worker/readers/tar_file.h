#pragma once

#include <archive.h>
#include <ddplaunch/failure.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "common/files.h"

namespace ddplaunch {

// Goes through the files in a tar file. Damage is a PermanentFailure that names the offset.
class TarFile {
 public:
  explicit TarFile(const std::filesystem::path& path);

  // Moves to the next regular file. Nothing at the end.
  std::optional<std::string> next_name();
  // The content of that file.
  std::string read();

  PermanentFailure damage(std::string_view problem) const;

 private:
  std::int64_t position() const { return archive_filter_bytes(archive_.get(), 0); }
  void require_complete() const;
  [[noreturn]] void throw_library_error() const;

  std::filesystem::path path_;
  DiskFile file_;
  std::unique_ptr<archive, int (*)(archive*)> archive_{archive_read_new(), archive_read_free};
  bool is_compressed_ = false;
  bool is_in_entry_ = false;
  std::int64_t entry_offset_ = 0;
  std::int64_t claimed_bytes_ = 0;
};

}  // namespace ddplaunch
