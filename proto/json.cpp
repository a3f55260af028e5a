#include "proto/json.h"

#include <boost/json/serialize.hpp>
#include <boost/nowide/utf/utf.hpp>

namespace ddplaunch::proto {

std::string valid_utf8(std::string_view bytes) {
  namespace utf = boost::nowide::utf;
  std::string text;
  for (const char *first = bytes.begin(), *next = first; first != bytes.end(); first = next) {
    if (utf::is_valid_codepoint(utf::utf_traits<char>::decode(next, bytes.end()))) {
      text.append(first, next);
    } else {
      text += "\uFFFD";
      next = first + 1;  // The decoder has also taken the next byte, which may be a quotation mark.
    }
  }
  return text;
}

std::string valid_json(const json::value& value) { return valid_utf8(json::serialize(value)); }

}  // namespace ddplaunch::proto
