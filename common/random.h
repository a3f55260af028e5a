#pragma once

#include <fmt/format.h>

#include <array>
#include <cstdint>
#include <random>
#include <string>

namespace ddplaunch {

// A seed for one of many streams. Unlike with seed + stream, (1, 0) and (0, 1) are unrelated. The
// C++ standard defines seed_seq's algorithm, so the result is the same everywhere.
inline std::uint64_t derive_seed(std::uint64_t seed, std::uint64_t stream) {
  std::seed_seq sequence{seed, seed >> 32U, stream, stream >> 32U};  // Uses 32 bits of each.
  std::array<std::uint32_t, 2> words{};
  sequence.generate(words.begin(), words.end());
  return std::uint64_t{words[1]} << 32U | words[0];
}

// Sixteen random hexadecimal digits, for a name that no other process will choose.
inline std::string random_id() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

}  // namespace ddplaunch
