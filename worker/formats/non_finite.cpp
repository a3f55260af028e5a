#include "worker/formats/non_finite.h"

#include <algorithm>
#include <cstring>

namespace ddplaunch {
namespace {

// A value is not finite if all bits of its exponent are set.
template <class Bits>
std::int64_t count_with(Bits exponent, std::string_view bytes) {
  constexpr std::size_t kChunkBytes = 1U << 15U;  // A counter of the values' own width is faster.
  std::int64_t count = 0;
  for (; bytes.size() >= sizeof(Bits); bytes.remove_prefix(std::min(bytes.size(), kChunkBytes))) {
    const std::size_t values = std::min(bytes.size(), kChunkBytes) / sizeof(Bits);
    Bits in_chunk = 0;
    for (std::size_t index = 0; index < values; ++index) {
      Bits bits = 0;
      std::memcpy(&bits, bytes.data() + index * sizeof(Bits), sizeof(Bits));
      in_chunk += (bits & exponent) == exponent ? 1 : 0;
    }
    count += static_cast<std::int64_t>(in_chunk);
  }
  return count;
}

}  // namespace

std::int64_t count_non_finite(std::string_view bytes, c10::ScalarType dtype) {
  using enum c10::ScalarType;
  if (dtype == Float || dtype == ComplexFloat) return count_with<std::uint32_t>(0x7F800000, bytes);
  if (dtype == Half || dtype == ComplexHalf) return count_with<std::uint16_t>(0x7C00, bytes);
  if (dtype == BFloat16) return count_with<std::uint16_t>(0x7F80, bytes);
  if (dtype != Double && dtype != ComplexDouble) return 0;
  return count_with<std::uint64_t>(0x7FF0000000000000, bytes);
}

}  // namespace ddplaunch
