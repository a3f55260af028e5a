#pragma once

#include <boost/json/parse.hpp>
#include <string>
#include <string_view>

namespace ddplaunch::proto {

namespace json = boost::json;

inline constexpr int kVersion = 1;

// Throws boost::system::system_error.
inline json::value parse_json(std::string_view text, bool allow_nan = false) {
  json::parse_options options;
  options.allow_infinity_and_nan = allow_nan;
  options.allow_invalid_utf8 = true;   // Messages quote file names, which are any bytes.
  options.allow_invalid_utf16 = true;  // Python writes those as lone surrogates.
  options.numbers = json::number_precision::precise;
  return json::parse(text, {}, options);
}

// File names and messages may be any bytes, and a limit may cut a character. Other programs would
// refuse the whole text for that. These two put U+FFFD in place of each byte that is not UTF-8.
std::string valid_utf8(std::string_view bytes);
std::string valid_json(const json::value& value);

}  // namespace ddplaunch::proto
