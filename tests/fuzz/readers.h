#pragma once

#include <cstdint>
#include <stdexcept>
#include <string_view>

#include "common/error.h"
#include "worker/formats/pickled_tensors.h"
#include "worker/formats/safetensors.h"
#include "worker/formats/zip_directory.h"

inline unsigned __int128 size_of(const ddplaunch::safetensors::Field& field) {
  unsigned __int128 values = 1;
  for (const std::int64_t along : field.shape) values *= along;
  if (field.dtype != nullptr) return values * field.dtype->bytes;
  return values / 2 == field.bytes ? values / 2 : values * 3 / 4;  // Of 4 bits, or of 6.
}

// Gives any bytes to each reader of weights. One may refuse them with an Error. If it accepts them,
// what it returns must be safe to read from, or this throws std::logic_error. It returns how many
// tensors were accepted.
inline std::size_t try_every_reader(std::string_view bytes) {
  using namespace ddplaunch;
  const auto require = [](bool holds) {
    if (!holds) throw std::logic_error("a reader has accepted what it must refuse");
  };
  const auto count_or_zero = [](auto read) -> std::size_t {
    try {
      return read();
    } catch (const Error&) {
      return 0;
    }
  };
  const auto as_safetensors = [&] {
    const std::size_t header = safetensors::header_bytes(bytes, bytes.size());
    const std::string_view data = bytes.substr(safetensors::kLengthBytes + header);
    const auto fields =
        safetensors::parse_header(bytes.substr(safetensors::kLengthBytes, header), data.size());
    unsigned __int128 end = 0;
    for (const auto& field : fields) {
      const unsigned __int128 size = size_of(field);
      require(field.offset == end && field.bytes == size);
      end += size;
    }
    require(end == data.size());
    return fields.size();
  };
  const auto as_index = [&] {
    const auto files = safetensors::parse_index(bytes);
    for (const auto& [key, file] : files) {
      require(!file.starts_with('/') && ('/' + file + '/').find("/../") == std::string::npos);
    }
    return files.size();
  };
  const auto as_pickle = [&] {
    const pickle::Graph graph = pickle::parse(bytes);
    find_storages(graph);
    const auto tensors = find_tensors(graph);
    for (const auto& [name, tensor] : tensors) {
      __int128 last = tensor.offset;
      for (std::size_t dim = 0; dim < tensor.shape.size(); ++dim) {
        require(tensor.shape[dim] >= 0 && tensor.strides.at(dim) >= 0);
        last += static_cast<__int128>(tensor.shape[dim] - 1) * tensor.strides[dim];
      }
      require(std::ranges::count(tensor.shape, 0) > 0 ||
              (tensor.offset >= 0 && (last + 1) * tensor.dtype->bytes == tensor.reach_bytes));
    }
    return tensors.size();
  };
  const auto as_zip = [&] {
    const auto read = [&](std::uint64_t offset, std::size_t size) {
      require(offset <= bytes.size() && size <= bytes.size() - offset);
      return std::string(bytes.substr(offset, size));
    };
    return read_zip_directory(bytes.size(), read).size();
  };
  return count_or_zero(as_zip) + count_or_zero(as_safetensors) + count_or_zero(as_index) +
         count_or_zero(as_pickle);
}
