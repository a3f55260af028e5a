#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "worker/formats/dtypes.h"

// The text in safetensors files: a file's header, and the index of several. The readers take any
// bytes, and throw an Error that says what is wrong with them.
namespace ddplaunch::safetensors {

inline constexpr std::size_t kLengthBytes = 8;               // They come before the header.
inline constexpr std::size_t kMaxHeaderBytes = 100'000'000;  // As in the format's own library.

struct Field {
  std::string name;
  const Dtype* dtype = nullptr;  // Null for values of under 8 bits, which LibTorch cannot convert.
  std::vector<std::int64_t> shape;
  std::uint64_t offset = 0;  // From the end of the header.
  std::uint64_t bytes = 0;

  bool operator==(const Field&) const = default;
};

// The header's size, from the start of a file of `file_bytes`.
std::size_t header_bytes(std::string_view start, std::uint64_t file_bytes);
// The fields, in the order of their offsets. Throws unless they fill `data_bytes` exactly.
std::vector<Field> parse_header(std::string_view header, std::uint64_t data_bytes);

// Sorts the fields so that each is aligned, and sets their offsets. Returns the file's header.
std::string lay_out(std::vector<Field>& fields);

// The file of each key. Throws if a file's name leads outside the index's folder.
std::map<std::string, std::string> parse_index(std::string_view text);

}  // namespace ddplaunch::safetensors
