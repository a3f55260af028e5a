#include "worker/data/epoch_order.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <random>

#include "tests/support/error_from.h"
#include "worker/data/permutation.h"

namespace ddplaunch {
namespace {

using Indices = std::vector<std::size_t>;

std::vector<Indices> batches_from(EpochOrder order, std::size_t position = 0,
                                  std::size_t most = SIZE_MAX) {
  std::vector<Indices> batches;
  while (batches.size() < most && order.batch_size_at(position) > 0) {
    for (std::size_t& index : batches.emplace_back(order.batch_size_at(position))) {
      index = order.index_at(position++);
    }
  }
  return batches;
}

TEST(Permutation, HasEachNumberOnce) {
  for (const std::size_t size : {1, 2, 3, 63, 64, 65, 255, 256, 257, 5000}) {
    Indices order = listed_order(size);
    std::ranges::transform(order, order.begin(), Permutation(size, size));
    std::ranges::sort(order);
    EXPECT_EQ(order, listed_order(size));
  }
}

TEST(Permutation, GivesEveryOrderEquallyOften) {
  std::map<Indices, int> counts;
  for (std::uint64_t seed = 0; seed < 2400; ++seed) {
    const Permutation order(4, seed);
    ++counts[{order(0), order(1), order(2), order(3)}];
  }
  double chi_square = 0;
  for (const auto& [order, count] : counts) chi_square += std::pow(count - 100, 2) / 100;
  EXPECT_EQ(counts.size(), 24U);
  EXPECT_LT(chi_square, 50);  // 23 degrees of freedom, and a chance of one in a thousand.
}

TEST(Permutation, SendsNeighboursToUnrelatedPlaces) {
  constexpr std::size_t kSize = 10'000'000'000;
  const Permutation order(kSize, 1);
  std::array<int, 100> counts{};
  for (std::size_t position = 0; position < 10'000; ++position) {
    ++counts.at(order(position) / (kSize / 10) * 10 + order(position + 1) % 10);
  }
  double chi_square = 0;
  for (const int count : counts) chi_square += std::pow(count - 100, 2) / 100;
  EXPECT_LT(chi_square, 150);
}

// Checkpoints depend on these. A table for the largest dataset would not fit in memory.
TEST(EpochOrder, NeverChanges) {
  const auto batch_at = [](std::size_t samples, std::size_t position) {
    const Batching batching{.samples = samples, .global_batch_size = 3, .shuffle = true, .seed = 3};
    return batches_from({batching, 1}, position, 1).at(0);
  };
  EXPECT_EQ(batch_at(kMaxShuffleTable, 0), (Indices{47055, 114302, 662549}));
  EXPECT_EQ(batch_at(kMaxShuffleTable + 1, 0), (Indices{912773, 315775, 841453}));
  EXPECT_EQ(batch_at(10'000'000'000, 9'000'000'000), (Indices{9440216103, 91555714, 3211524657}));
  Batching budget{.samples = 9, .global_batch_size = 9, .shuffle = true, .seed = 3};
  budget.sampling.token_budget = {12, [](std::size_t index) { return index; }, {}, 5};
  EXPECT_EQ(batches_from({budget, 1}),
            (std::vector<Indices>{{7}, {1}, {8}, {5, 4}, {2, 0}, {6, 3}}));
}

TEST(EpochOrder, TakesASamplersOrderAndShufflesItIfAsked) {
  Batching batching{.samples = 50, .global_batch_size = 20};
  batching.sampling.sampler = [](const Epoch& epoch) {
    return SampleOrder(10, [epoch](std::size_t position) { return 2 * position + epoch.number; });
  };
  const Indices odd{1, 3, 5, 7, 9, 11, 13, 15, 17, 19};
  EXPECT_EQ(batches_from({batching, 1}).at(0), odd);
  EXPECT_THAT(error_from([&] { batches_from({batching, 32}); }),
              testing::HasSubstr("gives the index 50, but the dataset has 50"));
  batching.shuffle = true;
  EXPECT_THAT(batches_from({batching, 1}).at(0),
              testing::AllOf(testing::Ne(odd), testing::UnorderedElementsAreArray(odd)));
  batching.drop_last = true;
  EXPECT_THAT(error_from([&] { count_steps(batching, 0); }), testing::HasSubstr("leaves no steps"));
}

TEST(TokenBudget, NoBatchExceedsItAndEachSampleComesOnceAlsoAfterAResume) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 100; ++trial) {
    std::vector<std::int64_t> lengths(1 + random() % 200);
    for (auto& length : lengths) length = static_cast<std::int64_t>(random() % 33);
    const TokenBudget budget{.tokens = static_cast<std::int64_t>(32 + random() % 100),
                             .length_of = [&](std::size_t index) { return lengths[index]; },
                             .buckets = trial % 2 == 0 ? std::vector<std::int64_t>{8, 16, 32}
                                                       : std::vector<std::int64_t>{},
                             .window = 1 + random() % 80};
    const Batching batching{.samples = lengths.size(),
                            .global_batch_size = 1 + random() % 20,
                            .shuffle = trial % 3 > 0,
                            .seed = random(),
                            .sampling = {.token_budget = budget}};
    const auto padded = [&](std::size_t index) {
      return budget.buckets.empty() ? lengths[index]
                                    : *std::ranges::lower_bound(budget.buckets, lengths[index]);
    };
    const std::vector<Indices> batches = batches_from({batching, trial});
    ASSERT_EQ(batches.size(), count_steps(batching, trial));
    Indices seen;
    for (const Indices& batch : batches) {
      ASSERT_EQ(batches_from({batching, trial}, seen.size(), 1).at(0), batch);
      const auto [shortest, longest] = std::ranges::minmax(batch, {}, padded);
      ASSERT_LE(padded(longest) * std::ssize(batch), budget.tokens);
      ASSERT_LE(batch.size(), batching.global_batch_size);
      ASSERT_TRUE(budget.buckets.empty() || padded(shortest) == padded(longest));
      seen.insert(seen.end(), batch.begin(), batch.end());
    }
    std::ranges::sort(seen);
    ASSERT_EQ(seen, listed_order(lengths.size()));
  }
}

TEST(TokenBudget, WastesLittleOnPadding) {
  const auto length_of = [](std::size_t index) { return 1 + hash_pair(index, 0) % 500; };
  const Batching batching{.samples = 5000,
                          .global_batch_size = 5000,
                          .sampling = {.token_budget = TokenBudget{8192, length_of}}};
  std::size_t tokens = 0;
  for (std::size_t index = 0; index < batching.samples; ++index) tokens += length_of(index);
  EXPECT_LT(count_steps(batching, 0) * 8192, tokens * 105 / 100);
}

TEST(TokenBudget, RefusesWhatCannotWork) {
  const auto nine = [](std::size_t /*index*/) { return 9; };
  const auto refusal = [](const TokenBudget& budget) {
    return error_from([&] {
      require_valid(budget);
      batch_by_tokens({7}, budget, 1, 0);
    });
  };
  EXPECT_THAT(refusal({8, nine}), testing::HasSubstr("sample 7 has a length of 9"));
  EXPECT_THAT(refusal({16, nine, {4, 8}}), testing::HasSubstr("raise the last bucket"));
  EXPECT_THAT(refusal({16, nine, {12, 10}}), testing::HasSubstr("must rise"));
  EXPECT_THAT(refusal({16}), testing::HasSubstr("no length_of"));
}

}  // namespace
}  // namespace ddplaunch
