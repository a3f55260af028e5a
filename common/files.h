#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace ddplaunch {

// A reader sees the old file or the whole new one. False if it could not be written.
bool write_by_rename(const std::filesystem::path& path, std::string_view content);

// At most `max_bytes` of a regular file, and nothing if there is none.
std::string read_start_of(const std::filesystem::path& path, std::size_t max_bytes);

// Some editors put one before a text.
inline std::string_view without_byte_order_mark(std::string_view text) {
  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  return text.substr(text.starts_with(kMark) ? kMark.size() : 0);
}

}  // namespace ddplaunch
