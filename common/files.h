#pragma once

#include <filesystem>
#include <string>
#include <string_view>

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

}  // namespace ddplaunch
