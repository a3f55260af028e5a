#include "worker/data/permutation.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>
#include <utility>

namespace ddplaunch {

// With halves of under 3 bits, some orders would be clearly more likely than others.
Permutation::Permutation(std::size_t size, std::uint64_t seed)
    : size_(size), half_bits_(std::max(3U, (static_cast<unsigned>(std::bit_width(size)) + 1) / 2)) {
  for (std::size_t round = 0; round < round_keys_.size(); ++round) {
    round_keys_[round] = hash_pair(seed, round);
  }
}

std::size_t Permutation::operator()(std::size_t position) const {
  const std::uint64_t mask = (std::uint64_t{1} << half_bits_) - 1;
  // The network permutes a power of four. Applying it again until the result is small enough
  // leaves a permutation of the smaller range.
  while (true) {
    std::uint64_t left = position >> half_bits_;
    std::uint64_t right = position & mask;
    for (const std::uint64_t key : round_keys_) {
      left = std::exchange(right, left ^ (hash_pair(key, right) & mask));
    }
    position = left << half_bits_ | right;
    if (position < size_) return position;
  }
}

std::vector<std::size_t> listed_order(std::size_t size) {
  std::vector<std::size_t> order(size);
  std::iota(order.begin(), order.end(), std::size_t{0});
  return order;
}

std::vector<std::size_t> shuffled_indices(std::size_t size, std::uint64_t seed) {
  std::vector<std::size_t> order = listed_order(size);
  // std::shuffle's result depends on the standard library, but all nodes must get the same order.
  std::mt19937_64 random(seed);
  for (std::size_t unplaced = size; unplaced > 1; --unplaced) {
    std::swap(order[unplaced - 1], order[random() % unplaced]);
  }
  return order;
}

}  // namespace ddplaunch
