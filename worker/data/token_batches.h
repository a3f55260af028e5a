#pragma once

#include <ddplaunch/sampling.h>

#include <cstddef>
#include <cstdint>
#include <vector>

namespace ddplaunch {

// Samples in the order of their batches.
struct TokenBatches {
  std::vector<std::size_t> indices;
  std::vector<std::size_t> ends;  // Of each batch, in `indices`.
};

// Throws a usage Error for a budget that cannot work.
void require_valid(const TokenBudget& budget);

// Sorts the samples by length, cuts them into batches of at most `max_samples`, and shuffles the
// batches. Throws a usage Error for a sample that fits in no batch.
TokenBatches batch_by_tokens(const std::vector<std::size_t>& indices, const TokenBudget& budget,
                             std::size_t max_samples, std::uint64_t seed);

}  // namespace ddplaunch
