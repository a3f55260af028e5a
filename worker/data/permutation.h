#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

// Checkpoints store only a position in these orders, so no later release may change them.
namespace ddplaunch {

// A quick hash of two numbers, for a seed of each sample and for digests.
constexpr std::uint64_t hash_pair(std::uint64_t first, std::uint64_t second) {
  const auto scramble = [](std::uint64_t bits) {  // SplitMix64's constants.
    bits += 0x9e3779b97f4a7c15U;
    bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
    return bits ^ (bits >> 31U);
  };
  return scramble(scramble(first) ^ second);
}

// A random order of the numbers below `size` that is computed and not stored: a Feistel network.
class Permutation {
 public:
  Permutation(std::size_t size, std::uint64_t seed);

  std::size_t operator()(std::size_t position) const;

 private:
  std::size_t size_;
  unsigned half_bits_;
  std::array<std::uint64_t, 8> round_keys_{};
};

// 0, 1, 2 and so on.
std::vector<std::size_t> listed_order(std::size_t size);
// A random order as a table, from a Fisher-Yates shuffle.
std::vector<std::size_t> shuffled_indices(std::size_t size, std::uint64_t seed);

}  // namespace ddplaunch
