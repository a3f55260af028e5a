#include "common/files.h"

#include <algorithm>
#include <fstream>

namespace ddplaunch {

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

}  // namespace ddplaunch
