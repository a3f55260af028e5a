#include "worker/formats/zip_directory.h"

#include <algorithm>
#include <cstring>
#include <string_view>

#include "common/error.h"

// The offsets are those of the zip specification's records.
namespace ddplaunch {
namespace {

constexpr std::size_t kEndBytes = 22;
constexpr std::size_t kLocator64Bytes = 20;
constexpr std::size_t kEnd64Bytes = 56;
constexpr std::size_t kEntryBytes = 46;
constexpr std::size_t kMaxCommentBytes = 65535;
constexpr std::uint64_t kMaxDirectoryBytes = std::uint64_t{256} << 20U;

Error damaged_directory() { return Error("the directory of its zip is damaged."); }

template <class Number>
Number number_at(std::string_view bytes, std::size_t offset) {
  if (offset + sizeof(Number) > bytes.size()) throw damaged_directory();
  Number number = 0;
  std::memcpy(&number, bytes.data() + offset, sizeof number);
  return number;
}

std::string read_directory_bytes(std::uint64_t file_bytes, const ReadBytes& read) {
  const auto read_within = [&](std::uint64_t offset, std::uint64_t bytes) {
    if (bytes > std::min(file_bytes, kMaxDirectoryBytes) || offset > file_bytes - bytes) {
      throw damaged_directory();
    }
    return read(offset, bytes);
  };
  const auto tail_bytes =
      std::min<std::uint64_t>(file_bytes, kLocator64Bytes + kEndBytes + kMaxCommentBytes);
  const std::string tail = read_within(file_bytes - tail_bytes, tail_bytes);
  const std::size_t end = tail.rfind("PK\x05\x06", tail.size() - std::min(tail.size(), kEndBytes));
  if (end == std::string::npos) {
    throw Error("it is cut short after {} bytes, as its zip has no end.", file_bytes);
  }
  if (end < kLocator64Bytes || tail.compare(end - kLocator64Bytes, 4, "PK\x06\x07") != 0) {
    return read_within(number_at<std::uint32_t>(tail, end + 16),
                       number_at<std::uint32_t>(tail, end + 12));
  }
  const std::string end64 =
      read_within(number_at<std::uint64_t>(tail, end - kLocator64Bytes + 8), kEnd64Bytes);
  return read_within(number_at<std::uint64_t>(end64, 48), number_at<std::uint64_t>(end64, 40));
}

}  // namespace

std::map<std::string, std::uint32_t> read_zip_directory(std::uint64_t file_bytes,
                                                        const ReadBytes& read) {
  const std::string directory = read_directory_bytes(file_bytes, read);
  std::map<std::string, std::uint32_t> records;
  for (std::string_view rest = directory; !rest.empty();) {
    const std::size_t name_bytes = number_at<std::uint16_t>(rest, 28);
    const std::size_t entry_bytes = kEntryBytes + name_bytes + number_at<std::uint16_t>(rest, 30) +
                                    number_at<std::uint16_t>(rest, 32);
    if (!rest.starts_with("PK\x01\x02") || entry_bytes > rest.size()) throw damaged_directory();
    records[std::string(rest.substr(kEntryBytes, name_bytes))] = number_at<std::uint32_t>(rest, 16);
    rest.remove_prefix(entry_bytes);
  }
  return records;
}

}  // namespace ddplaunch
