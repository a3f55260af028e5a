#pragma once

#include <algorithm>
#include <boost/json/serialize.hpp>
#include <boost/json/value_to.hpp>
#include <boost/mp11/algorithm.hpp>
#include <optional>
#include <span>
#include <variant>

#include "proto/json.h"

// Every message is one line of JSON with a version. Where there are several kinds, it has a type.
namespace ddplaunch::proto {

inline std::string line_of(json::object fields) {
  fields["version"] = kVersion;
  return json::serialize(fields) + '\n';
}

// Calls `read` with the line's fields. Nothing if the line is malformed or of another version.
template <class Value, class Read>
std::optional<Value> read_line(std::string_view line, Read read) {
  try {
    const json::value fields = parse_json(line);
    if (fields.at("version") != kVersion) return std::nullopt;
    return read(fields);
  } catch (const boost::system::system_error&) {
    return std::nullopt;
  }
}

// The same for a line whose type is in `types`. `read` also gets the index of that type.
template <class Value, class Read>
std::optional<Value> read_typed_line(std::string_view line, std::span<const std::string_view> types,
                                     Read read) {
  return read_line<Value>(line, [&](const json::value& fields) -> std::optional<Value> {
    const auto type = std::ranges::find(types, std::string_view(fields.at("type").as_string()));
    if (type == types.end()) return std::nullopt;
    return read(static_cast<std::size_t>(type - types.begin()), fields);
  });
}

template <class Variant>
Variant read_alternative(std::size_t index, const json::value& fields) {
  return boost::mp11::mp_with_index<std::variant_size_v<Variant>>(index, [&](auto known) {
    return Variant(json::value_to<std::variant_alternative_t<known, Variant>>(fields));
  });
}

}  // namespace ddplaunch::proto
