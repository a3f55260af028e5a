#include "proto/trainer_note.h"

#include <elf.h>

#include <bit>
#include <cstddef>
#include <fstream>
#include <optional>
#include <string>

#include "common/error.h"

namespace ddplaunch::proto {
namespace {

using namespace std::string_view_literals;

// The sizes of the name and of the content, the type, and the name, as in detail/stamp.h.
constexpr auto kNoteHead = "\12\0\0\0\30\0\0\0\1\0\0\0ddplaunch\0\0\0"sv;

class ElfFile {
 public:
  explicit ElfFile(const std::filesystem::path& path)
      : name_(path.string()), file_(path, std::ios::binary) {
    if (!file_) {
      throw Error(errno == ENOENT ? kExitNotFound : kExitCannotRun,
                  "cannot read {}: {}. Check the path, and that it has been built.", name_,
                  errno_text());
    }
    std::error_code not_a_file;
    size_ = std::filesystem::file_size(path, not_a_file);
    if (not_a_file || size_ < EI_NIDENT || bytes_at(0, SELFMAG) != ELFMAG ||
        bytes_at(EI_CLASS, 1)[0] != ELFCLASS64) {
      throw Error(kExitCannotRun,
                  "{} is not a shared library. Build it with ddplaunch_add_trainer in CMake.",
                  name_);
    }
  }

  // Checks every segment, because the loader dies of SIGBUS if one lies past the file's end.
  std::optional<TrainerNote> find_note() {
    std::optional<TrainerNote> note;
    const auto header = value_at<Elf64_Ehdr>(0);
    for (std::uint64_t index = 0; index < header.e_phnum; ++index) {
      const auto segment = value_at<Elf64_Phdr>(header.e_phoff + index * sizeof(Elf64_Phdr));
      require_inside(segment.p_offset, segment.p_filesz);
      if (segment.p_type != PT_NOTE) continue;
      const auto found = bytes_at(segment.p_offset, segment.p_filesz).find(kNoteHead);
      if (found == std::string::npos) continue;
      note = value_at<TrainerNote>(segment.p_offset + found + kNoteHead.size());
    }
    return note;
  }

 private:
  void require_inside(std::uint64_t offset, std::uint64_t size) const {
    if (size == 0 || (offset <= size_ && size <= size_ - offset)) return;
    throw Error(kExitCannotRun, "{} is cut short after {} bytes. Build or copy it again.", name_,
                size_);
  }

  std::string bytes_at(std::uint64_t offset, std::uint64_t size) {
    require_inside(offset, size);
    std::string bytes(size, '\0');
    file_.seekg(static_cast<std::streamoff>(offset)).read(bytes.data(), std::ssize(bytes));
    return bytes;
  }

  template <class Value>
  Value value_at(std::uint64_t offset) {
    std::array<char, sizeof(Value)> bytes{};
    bytes_at(offset, bytes.size()).copy(bytes.data(), bytes.size());
    return std::bit_cast<Value>(bytes);
  }

  std::string name_;
  std::ifstream file_;
  std::uint64_t size_ = 0;
};

}  // namespace

std::optional<TrainerNote> find_trainer_note(const std::filesystem::path& path) {
  return ElfFile(path).find_note();
}

}  // namespace ddplaunch::proto
