#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "worker/formats/npy.h"

namespace ddplaunch {

// Where the tokens of a file are.
struct TokenLayout {
  const Dtype* dtype = nullptr;
  bool is_big_endian = false;
  std::uint64_t offset = 0;
  std::uint64_t tokens = 0;
};

// What to make of a file that has no header.
struct RawTokens {
  const Dtype* dtype = nullptr;  // Null refuses the file.
  bool is_assumed = false;       // The user has not named the dtype.
};

// How much of a file's start find_tokens needs.
inline constexpr std::size_t kTokenFileStartBytes = npy::kMaxHeaderBytes;

bool can_hold_tokens(const Dtype& dtype);

// Takes any bytes. Throws an Error that names the offset if the file is damaged, and a usage Error
// if it may be sound but cannot be read as tokens.
TokenLayout find_tokens(std::string_view start, std::uint64_t file_bytes, const RawTokens& raw);

// `bytes` holds as many tokens as `into` has room for. It need not be aligned.
void widen_tokens(const TokenLayout& layout, const char* bytes, std::span<std::int64_t> into);

}  // namespace ddplaunch
