#include "worker/formats/token_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "common/error.h"

namespace ddplaunch {
namespace {

using c10::ScalarType;

// llm.c's header is 256 int32 values: a magic number, a version and the number of tokens.
struct LlmcFormat {
  std::int32_t magic;
  std::int32_t version;
  ScalarType type;
};
constexpr auto kLlmcFormats = std::to_array<LlmcFormat>(
    {{20240520, 1, ScalarType::UInt16}, {20240801, 7, ScalarType::UInt32}});
constexpr std::uint64_t kLlmcHeaderBytes = 1024;

template <class Value>
Value unaligned_at(const char* bytes, std::size_t index) {
  Value value{};
  std::memcpy(&value, bytes + index * sizeof(Value), sizeof(Value));
  return value;
}

template <class Value>
Value unaligned_at(std::string_view bytes, std::size_t index) {
  return unaligned_at<Value>(&bytes.at(index * sizeof(Value)), 0);
}

TokenLayout find_npy_tokens(std::string_view start, std::uint64_t file_bytes) {
  const npy::Header header = npy::parse_header(start, file_bytes);
  if (!can_hold_tokens(*header.dtype)) {
    throw Error(kExitUsage, "it holds {} values. Save the tokens as uint16 or int32",
                header.dtype->in_python);
  }
  if (std::ranges::count_if(header.shape, [](std::int64_t size) { return size > 1; }) > 1) {
    throw Error(kExitUsage,
                "it has the shape {}, and samples would cross its rows. If they may, save "
                "array.ravel()",
                header.shape);
  }
  return {header.dtype, header.is_big_endian, header.data_offset,
          header.data_bytes / header.dtype->bytes};
}

TokenLayout find_llmc_tokens(std::string_view start, std::uint64_t file_bytes,
                             const LlmcFormat& format) {
  if (file_bytes < kLlmcHeaderBytes) throw Error("it ends at byte {}, in its header", file_bytes);
  if (const auto version = unaligned_at<std::int32_t>(start, 1); version != format.version) {
    throw Error("it has llm.c's version {} at byte 4, and only {} is known for its magic number",
                version, format.version);
  }
  const TokenLayout layout{.dtype = find_dtype(&Dtype::type, format.type),
                           .offset = kLlmcHeaderBytes,
                           .tokens = unaligned_at<std::uint32_t>(start, 2)};
  const std::uint64_t end = layout.offset + layout.tokens * layout.dtype->bytes;
  if (end == file_bytes) return layout;
  throw Error("it ends at byte {}, but its header says that its {} tokens end at byte {}",
              file_bytes, layout.tokens, end);
}

// Wider tokens that are read as 16 bits have 0, or nearly 0, in every second place.
bool looks_wider_than_16_bits(std::string_view start) {
  constexpr std::size_t kMinPairs = 64;
  constexpr std::uint16_t kMaxHighHalf = 7;  // Vocabularies have under 2^19 tokens.
  std::array<std::uint16_t, 2> largest{};
  for (std::size_t index = 0; index < start.size() / 2; ++index) {
    largest[index % 2] = std::max(largest[index % 2], unaligned_at<std::uint16_t>(start, index));
  }
  return start.size() >= 4 * kMinPairs && largest[1] <= kMaxHighHalf &&
         largest[0] > 4 * kMaxHighHalf;
}

TokenLayout find_raw_tokens(std::string_view start, std::uint64_t file_bytes,
                            const RawTokens& raw) {
  if (raw.dtype == nullptr) {
    throw Error(
        "it has neither NumPy's header nor llm.c's at byte 0. If it holds only tokens, set "
        "TokenOptions::raw_dtype");
  }
  if (file_bytes % raw.dtype->bytes != 0) {
    throw Error("it ends at byte {}, in the middle of a {} token", file_bytes,
                raw.dtype->in_python);
  }
  if (raw.is_assumed && looks_wider_than_16_bits(start)) {
    throw Error(kExitUsage,
                "it has no header, and its tokens seem to have more than 16 bits. Set "
                "TokenOptions::raw_dtype to their dtype");
  }
  return {.dtype = raw.dtype, .tokens = file_bytes / raw.dtype->bytes};
}

template <class Token>
void widen_from(const char* bytes, bool is_big_endian, std::span<std::int64_t> into) {
  const auto widen = [&](const auto& read) {
    for (std::size_t index = 0; index < into.size(); ++index) {
      into[index] = static_cast<std::int64_t>(read(index));
    }
  };
  if (!is_big_endian) {
    return widen([bytes](std::size_t index) { return unaligned_at<Token>(bytes, index); });
  }
  widen([&](std::size_t index) {
    auto parts = unaligned_at<std::array<char, sizeof(Token)>>(bytes, index);
    std::ranges::reverse(parts);
    return std::bit_cast<Token>(parts);
  });
}

}  // namespace

bool can_hold_tokens(const Dtype& dtype) {
  return dtype.in_python.find("int") != std::string_view::npos && dtype.type != ScalarType::Char;
}

TokenLayout find_tokens(std::string_view start, std::uint64_t file_bytes, const RawTokens& raw) {
  if (file_bytes == 0) throw Error("it is empty, and ends at byte 0");
  if (start.starts_with(npy::kMagic)) return find_npy_tokens(start, file_bytes);
  for (const LlmcFormat& format : kLlmcFormats) {
    if (start.size() >= 4 && unaligned_at<std::int32_t>(start, 0) == format.magic) {
      return find_llmc_tokens(start, file_bytes, format);
    }
  }
  return find_raw_tokens(start, file_bytes, raw);
}

void widen_tokens(const TokenLayout& layout, const char* bytes, std::span<std::int64_t> into) {
  const bool swaps = layout.is_big_endian;
  switch (layout.dtype->type) {
    case ScalarType::Byte:
      widen_from<std::uint8_t>(bytes, swaps, into);
      break;
    case ScalarType::UInt16:
      widen_from<std::uint16_t>(bytes, swaps, into);
      break;
    case ScalarType::Short:
      widen_from<std::int16_t>(bytes, swaps, into);
      break;
    case ScalarType::UInt32:
      widen_from<std::uint32_t>(bytes, swaps, into);
      break;
    case ScalarType::Int:
      widen_from<std::int32_t>(bytes, swaps, into);
      break;
    default:
      widen_from<std::int64_t>(bytes, swaps, into);
      break;
  }
}

}  // namespace ddplaunch
