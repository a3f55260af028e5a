#pragma once

#include <stdexcept>
#include <string_view>
#include <vector>

#include "common/error.h"
#include "worker/formats/token_file.h"

// Gives any bytes to the readers of arrays and of tokens. They may refuse them with an Error. What
// they accept must lie within the bytes, or this throws std::logic_error. Returns the tokens.
inline std::vector<std::int64_t> try_token_readers(std::string_view bytes) {
  using namespace ddplaunch;
  const auto require = [](bool holds) {
    if (!holds) throw std::logic_error("a reader has accepted what it must refuse");
  };
  try {
    if (bytes.starts_with(npy::kMagic)) {
      const npy::Header header = npy::parse_header(bytes, bytes.size());
      unsigned __int128 size = header.dtype->bytes;
      for (const std::int64_t along : header.shape) size *= along;
      require(size == header.data_bytes && header.data_offset + size == bytes.size());
    }
    const TokenLayout layout = find_tokens(bytes.substr(0, kTokenFileStartBytes), bytes.size(),
                                           {find_dtype(&Dtype::in_python, "uint16"), true});
    require(layout.offset + layout.tokens * layout.dtype->bytes == bytes.size());
    std::vector<std::int64_t> tokens(layout.tokens);
    widen_tokens(layout, bytes.data() + layout.offset, tokens);
    return tokens;
  } catch (const Error&) {
    return {};
  }
}
