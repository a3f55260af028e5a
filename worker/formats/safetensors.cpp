#include "worker/formats/safetensors.h"

#include <fmt/ranges.h>

#include <array>
#include <bit>
#include <boost/json/serialize.hpp>
#include <boost/json/value_from.hpp>
#include <boost/json/value_to.hpp>
#include <filesystem>
#include <functional>
#include <tuple>

#include "common/error.h"
#include "common/files.h"
#include "proto/json.h"

namespace ddplaunch::safetensors {
namespace {

namespace json = boost::json;
using Length = std::array<char, kLengthBytes>;
static_assert(std::endian::native == std::endian::little, "as safetensors is");

// 0 unless the dtype packs several values into a byte.
std::uint64_t packed_bits_of(std::string_view dtype_name) {
  if (dtype_name == "F4") return 4;
  return dtype_name == "F6_E2M3" || dtype_name == "F6_E3M2" ? 6 : 0;
}

std::optional<std::uint64_t> packed_bytes_of(std::uint64_t bits,
                                             std::span<const std::int64_t> shape) {
  const auto values = bytes_of(*find_dtype(&Dtype::in_safetensors, "U8"), shape);
  if (!values || *values % 8 * bits % 8 != 0) return std::nullopt;  // It must fill whole bytes.
  return *values / 8 * bits + *values % 8 * bits / 8;
}

Field parse_field(std::string name, const json::value& facts) {
  const std::string_view dtype_name = facts.at("dtype").as_string();
  const Dtype* dtype = find_dtype(&Dtype::in_safetensors, dtype_name);
  const std::uint64_t packed_bits = packed_bits_of(dtype_name);
  if (dtype == nullptr && packed_bits == 0) {
    throw Error("'{}' has the unknown dtype {:.20}.", name, dtype_name);
  }
  auto shape = json::value_to<std::vector<std::int64_t>>(facts.at("shape"));
  const auto bytes =
      dtype != nullptr ? bytes_of(*dtype, shape) : packed_bytes_of(packed_bits, shape);
  if (!bytes) throw Error("'{}' has a shape that no tensor can have.", name);
  const auto [first, end] = json::value_to<std::array<std::uint64_t, 2>>(facts.at("data_offsets"));
  if (end < first || end - first != *bytes) {
    throw Error("'{}' is {} {}, which takes {} bytes, but it lies from byte {} to {}.", name,
                dtype_name, shape, *bytes, first, end);
  }
  return {std::move(name), dtype, std::move(shape), first, *bytes};
}

}  // namespace

std::size_t header_bytes(std::string_view start, std::uint64_t file_bytes) {
  Length length{};
  if (start.copy(length.data(), length.size()) < length.size()) {
    throw Error("it has only {} bytes.", file_bytes);
  }
  const auto bytes = std::bit_cast<std::uint64_t>(length);
  if (bytes > kMaxHeaderBytes) {
    throw Error("it is no safetensors file, as its header would take {} bytes, of at most {}.",
                bytes, kMaxHeaderBytes);
  }
  if (kLengthBytes + bytes > file_bytes) {
    throw Error("it is cut short: it has {} bytes, and its header alone takes {}.", file_bytes,
                bytes);
  }
  return bytes;
}

std::vector<Field> parse_header(std::string_view header, std::uint64_t data_bytes) {
  std::vector<Field> fields;
  try {
    const json::value all = proto::parse_json(header);
    for (const auto& entry : all.as_object()) {
      if (entry.key() != "__metadata__") fields.push_back(parse_field(entry.key(), entry.value()));
    }
  } catch (const boost::system::system_error& error) {
    throw Error("its header is malformed: {}.", error.code().message());
  }
  std::ranges::stable_sort(fields, {},
                           [](const Field& field) { return std::tie(field.offset, field.bytes); });
  std::uint64_t end = 0;
  for (const Field& field : fields) {
    if (field.offset != end) {
      throw Error("'{}' starts at byte {}, {} what comes before it, which ends at {}.", field.name,
                  field.offset, field.offset < end ? "and overlaps" : "apart from", end);
    }
    end += field.bytes;
  }
  if (end != data_bytes) {
    throw Error("it is {}: its tensors take {} bytes, and it has {} for them.",
                end > data_bytes ? "cut short" : "too long", end, data_bytes);
  }
  return fields;
}

std::string lay_out(std::vector<Field>& fields) {
  std::ranges::stable_sort(fields, std::greater(),
                           [](const Field& field) { return field.dtype->bytes; });
  // Hugging Face's loaders ask which framework a file is for.
  json::object all{{"__metadata__", json::object{{"format", "pt"}}}};
  std::uint64_t end = 0;
  for (Field& field : fields) {
    field.offset = end;
    field.bytes = bytes_of(*field.dtype, field.shape).value_or(0);
    end += field.bytes;
    all[field.name] = json::object{{"dtype", field.dtype->in_safetensors},
                                   {"shape", json::value_from(field.shape)},
                                   {"data_offsets", json::array{field.offset, end}}};
  }
  std::string header = json::serialize(all);
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const auto length = std::bit_cast<Length>(std::uint64_t{header.size()});
  return std::string(length.begin(), length.end()) + header;
}

std::map<std::string, std::string> parse_index(std::string_view text) {
  std::map<std::string, std::string> files;
  try {
    files = json::value_to<decltype(files)>(
        proto::parse_json(without_byte_order_mark(text)).at("weight_map"));
  } catch (const boost::system::system_error& error) {
    throw Error("it is no index of weights, which is JSON in UTF-8 with a weight_map: {}.",
                error.code().message());
  }
  for (const auto& [key, file] : files) {
    const std::filesystem::path path(file);
    if (path.is_absolute() || std::ranges::count(path, "..") > 0 ||
        file.find('\0') != std::string::npos) {
      throw Error("it puts '{}' in {:?}, which is outside its folder.", key, file);
    }
  }
  return files;
}

}  // namespace ddplaunch::safetensors
