#include "worker/formats/npy.h"

#include <charconv>
#include <cstring>
#include <map>
#include <optional>
#include <string>

#include "common/error.h"

namespace ddplaunch::npy {
namespace {

// Reads the Python dictionary in a header.
class DictionaryReader {
 public:
  DictionaryReader(std::string_view text, std::size_t offset) : text_(text), offset_(offset) {}

  bool take(std::string_view word) {
    skip_spaces();
    if (!text_.substr(offset_).starts_with(word)) return false;
    offset_ += word.size();
    return true;
  }
  void expect(std::string_view word) {
    if (!take(word)) throw lacks(fmt::format("'{}'", word));
  }

  std::string_view quoted() {
    const char quote = take("\"") ? '"' : '\'';
    if (quote == '\'' && !take("'")) throw lacks("a text in quotes");
    const std::size_t end = text_.find(quote, offset_);
    if (end == std::string_view::npos) throw lacks("a closing quote");
    const std::size_t start = std::exchange(offset_, end + 1);
    return text_.substr(start, end - start);
  }

  bool boolean() {
    if (take("True")) return true;
    expect("False");
    return false;
  }

  std::vector<std::int64_t> sizes() {
    std::vector<std::int64_t> found;
    expect("(");
    while (!take(")")) {
      const auto [end, error] = std::from_chars(text_.data() + offset_, text_.data() + text_.size(),
                                                found.emplace_back());
      if (error != std::errc()) throw lacks("a size");
      offset_ = static_cast<std::size_t>(end - text_.data());
      take("L");  // From Python 2.
      take(",");
    }
    return found;
  }

  Error lacks(std::string_view what) const {
    return Error("its .npy header should have {} at byte {}", what, offset_);
  }

 private:
  void skip_spaces() {
    offset_ = std::min(text_.find_first_not_of(" \t\n", offset_), text_.size());
  }

  std::string_view text_;
  std::size_t offset_;
};

// As in "<u2".
const Dtype& dtype_of(std::string_view description) {
  static const std::map<std::string_view, std::string_view> names{
      {"b1", "bool"},   {"u1", "uint8"},   {"u2", "uint16"},  {"u4", "uint32"},
      {"u8", "uint64"}, {"i1", "int8"},    {"i2", "int16"},   {"i4", "int32"},
      {"i8", "int64"},  {"f2", "float16"}, {"f4", "float32"}, {"f8", "float64"}};
  const auto found =
      description.find_first_of("<>|=") == 0 ? names.find(description.substr(1)) : names.end();
  if (found == names.end()) {
    throw Error("its .npy header has the dtype {:?}, which is not a plain number",
                description.substr(0, 20));
  }
  return *find_dtype(&Dtype::in_python, found->second);
}

void read_dictionary(DictionaryReader reader, Header& header) {
  bool has_shape = false;
  reader.expect("{");
  while (!reader.take("}")) {
    const std::string_view key = reader.quoted();
    reader.expect(":");
    if (key == "descr") {
      const std::string_view description = reader.quoted();
      header.dtype = &dtype_of(description);
      header.is_big_endian = description[0] == '>';
    } else if (key == "fortran_order") {
      header.is_column_major = reader.boolean();
    } else if (key == "shape") {
      header.shape = reader.sizes();
      has_shape = true;
    } else {
      throw reader.lacks("the key descr, fortran_order or shape");
    }
    reader.take(",");
  }
  if (header.dtype == nullptr || !has_shape) throw reader.lacks("a dtype and a shape");
}

}  // namespace

Header parse_header(std::string_view start, std::uint64_t file_bytes) {
  constexpr std::size_t kVersionEnd = 8;
  if (!start.starts_with(kMagic)) throw Error("it has no .npy header at byte 0");
  if (start.size() < kVersionEnd + 4) {
    throw Error("it ends at byte {}, in its header", start.size());
  }
  const auto version = static_cast<unsigned char>(start[kMagic.size()]);
  if (version < 1 || version > 3) {
    throw Error("it has the .npy version {} at byte 6, and only 1 to 3 are known", version);
  }
  const std::size_t length_bytes = version == 1 ? 2 : 4;
  std::uint32_t length = 0;
  std::memcpy(&length, start.data() + kVersionEnd, length_bytes);
  Header header;
  header.data_offset = kVersionEnd + length_bytes + length;
  if (header.data_offset > std::min(start.size(), kMaxHeaderBytes)) {
    throw Error("it claims a header of {} bytes at byte 8, but the file has {} and the limit is {}",
                header.data_offset, file_bytes, kMaxHeaderBytes);
  }
  read_dictionary({start.substr(0, header.data_offset), kVersionEnd + length_bytes}, header);

  const std::optional<std::uint64_t> bytes = bytes_of(*header.dtype, header.shape);
  if (!bytes) {
    throw Error("its .npy header, which ends at byte {}, has an impossible shape",
                header.data_offset);
  }
  if (*bytes != file_bytes - header.data_offset) {
    throw Error("it ends at byte {}, but its header says that its values end at byte {}",
                file_bytes, header.data_offset + *bytes);
  }
  header.data_bytes = *bytes;
  return header;
}

}  // namespace ddplaunch::npy
