#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "worker/formats/dtypes.h"

// The header of NumPy's .npy files.
namespace ddplaunch::npy {

inline constexpr std::string_view kMagic = "\x93NUMPY";
// With the magic and the length. NumPy's own reader takes no larger header by default.
inline constexpr std::size_t kMaxHeaderBytes = 10'012;

struct Header {
  const Dtype* dtype = nullptr;
  bool is_big_endian = false;
  bool is_column_major = false;
  std::vector<std::int64_t> shape;
  std::uint64_t data_offset = 0;
  std::uint64_t data_bytes = 0;
};

// `start` is the start of a file of `file_bytes`. Takes any bytes, and throws an Error that names
// the offset unless the array fills the rest of the file exactly.
Header parse_header(std::string_view start, std::uint64_t file_bytes);

}  // namespace ddplaunch::npy
