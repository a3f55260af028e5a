#include "worker/readers/tar_file.h"

#include <archive_entry.h>

#include <algorithm>
#include <utility>

namespace ddplaunch {
namespace {

constexpr std::int64_t kTarBlockBytes = 512;
constexpr std::size_t kTarReadBytes = std::size_t{64} << 10U;
constexpr std::uint64_t kMaxTarPaddingBytes = std::uint64_t{1} << 20U;
// A compressed file can hold far more than its own size, and a sample must fit in memory.
constexpr std::int64_t kMaxTarEntryBytes = std::int64_t{4} << 30U;

}  // namespace

TarFile::TarFile(const std::filesystem::path& path) : path_(path), file_(DiskFile::open(path)) {
  for (const auto enable : {archive_read_support_format_tar, archive_read_support_filter_gzip,
                            archive_read_support_filter_zstd, archive_read_support_filter_xz,
                            archive_read_support_filter_bzip2}) {
    enable(archive_.get());
  }
  if (archive_read_open_fd(archive_.get(), file_.descriptor(), kTarReadBytes) != ARCHIVE_OK) {
    throw_library_error();
  }
  is_compressed_ = archive_filter_count(archive_.get()) > 1;
}

PermanentFailure TarFile::damage(std::string_view problem) const {
  return PermanentFailure(fmt::format("at byte {}{}, {}", entry_offset_,
                                      is_compressed_ ? " of the uncompressed data" : "", problem));
}

// libarchive also accepts a file that stops between two entries, or that has zeros in its middle.
void TarFile::require_complete() const {
  if (position() - entry_offset_ < kTarBlockBytes) {
    throw damage("the file ends without the marker of a complete tar file");
  }
  if (is_compressed_) return;
  const auto rest = file_.size() - static_cast<std::uint64_t>(position());
  if (rest <= kMaxTarPaddingBytes &&
      file_.read_at(position(), rest).find_first_not_of('\0') == std::string::npos) {
    return;
  }
  throw damage(fmt::format(
      "zeros mark the end, but {} more bytes follow. To join tar files, use tar --concatenate",
      rest));
}

void TarFile::throw_library_error() const {
  const int number = archive_errno(archive_.get());
  if (number == EIO || number == ESTALE) throw FileError("read", path_, number);
  const char* text = archive_error_string(archive_.get());
  throw damage(fmt::format("libarchive reports: {}", text != nullptr ? text : "damaged data"));
}

std::optional<std::string> TarFile::next_name() {
  while (true) {
    if (std::exchange(is_in_entry_, true) && archive_read_data_skip(archive_.get()) != ARCHIVE_OK) {
      throw_library_error();
    }
    entry_offset_ = position();
    archive_entry* entry = nullptr;
    const int status = archive_read_next_header(archive_.get(), &entry);
    if (status == ARCHIVE_EOF) {
      require_complete();
      return std::nullopt;
    }
    // It warns of a name that the locale cannot show, and then gives the name's bytes.
    if (status != ARCHIVE_OK && status != ARCHIVE_WARN) throw_library_error();
    const char* name = archive_entry_pathname(entry);
    if (name == nullptr) throw damage("an entry has no name");
    if (archive_entry_hardlink(entry) != nullptr || archive_entry_symlink(entry) != nullptr) {
      throw damage(
          fmt::format("{:?} is a link. Pack the file itself, as tar --dereference "
                      "--hard-dereference does",
                      name));
    }
    claimed_bytes_ = archive_entry_size(entry);
    if (archive_entry_filetype(entry) == AE_IFREG) return name;
  }
}

std::string TarFile::read() {
  const auto file_bytes = static_cast<std::int64_t>(file_.size());
  const std::int64_t limit =
      is_compressed_ ? kMaxTarEntryBytes : std::min(kMaxTarEntryBytes, file_bytes - position());
  if (claimed_bytes_ < 0 || claimed_bytes_ > limit) {
    throw damage(
        fmt::format("an entry claims {} bytes, but at most {} can follow", claimed_bytes_, limit));
  }
  std::string content;
  content.reserve(static_cast<std::size_t>(std::min(claimed_bytes_, file_bytes)));
  while (std::ssize(content) < claimed_bytes_) {
    const void* block = nullptr;
    std::size_t bytes = 0;
    la_int64_t offset = 0;
    const int status = archive_read_data_block(archive_.get(), &block, &bytes, &offset);
    if (status < ARCHIVE_OK) throw_library_error();
    if (status == ARCHIVE_EOF || offset != std::ssize(content)) {
      throw damage("an entry is a sparse file. Pack it without --sparse");
    }
    content.append(static_cast<const char*>(block), bytes);
  }
  return content;
}

}  // namespace ddplaunch
