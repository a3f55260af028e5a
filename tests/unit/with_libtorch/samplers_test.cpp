#include <ddplaunch/sampling.h>
#include <gmock/gmock.h>

#include <cmath>
#include <set>

#include "tests/support/error_from.h"

namespace ddplaunch {
namespace {

std::vector<std::size_t> drawn_by(const Sampler& sampler, std::size_t size, std::int64_t epoch) {
  const SampleOrder order = sampler({epoch, size, static_cast<std::uint64_t>(100 + epoch), 7});
  std::vector<std::size_t> indices;
  while (indices.size() < order.size) indices.push_back(order.index_at(indices.size()));
  return indices;
}

TEST(WeightedSampler, DrawsInProportionAndNeverAWeightOfZero) {
  const std::vector<double> weights{0, 1, 0, 3, 6, 0};
  const auto with = drawn_by(weighted_sampler(weights, 10'000), 6, 0);
  std::vector<std::size_t> firsts;
  for (int epoch = 0; epoch < 10'000; ++epoch) {
    const auto without = drawn_by(weighted_sampler(weights, 3, /*replacement=*/false), 6, epoch);
    ASSERT_EQ(std::set(without.begin(), without.end()), (std::set<std::size_t>{1, 3, 4}));
    firsts.push_back(without[0]);
  }
  for (std::size_t index = 0; index < weights.size(); ++index) {
    const double expected = 1000 * weights[index];
    EXPECT_NEAR(std::ranges::count(with, index), expected, 4 * std::sqrt(expected));
    EXPECT_NEAR(std::ranges::count(firsts, index), expected, 4 * std::sqrt(expected));
  }
}

TEST(MixtureSampler, GivesEachPartItsShareAndRepeatsNoSampleEarly) {
  const Sampler sampler = mixture_sampler({120, 9, 5}, {3, 0, 1}, 40);
  std::vector<int> counts(134);
  for (int epoch = 0; epoch < 4; ++epoch) {
    const auto indices = drawn_by(sampler, 134, epoch);
    const auto is_first_part = [](std::size_t index) { return index < 120; };
    EXPECT_EQ(std::ranges::count_if(indices, is_first_part), 30);
    EXPECT_FALSE(std::ranges::is_partitioned(indices, is_first_part));
    for (const std::size_t index : indices) ++counts.at(index);
  }
  std::vector<int> expected(120, 1);
  expected.resize(129, 0);
  expected.resize(134, 8);
  EXPECT_EQ(counts, expected);
}

// Checkpoints depend on these.
TEST(Samplers, TheirOrdersNeverChange) {
  using Drawn = std::vector<std::size_t>;
  EXPECT_EQ(drawn_by(weighted_sampler({1, 2, 3, 4}, 6), 4, 1), (Drawn{1, 2, 2, 3, 3, 3}));
  EXPECT_EQ(drawn_by(weighted_sampler({1, 2, 3, 4}, 4, false), 4, 1), (Drawn{3, 2, 1, 0}));
  EXPECT_EQ(drawn_by(mixture_sampler({7, 2}, {1, 1}, 6), 9, 1), (Drawn{6, 7, 8, 0, 2, 8}));
}

TEST(Samplers, RefuseWhatCannotWork) {
  using testing::HasSubstr;
  EXPECT_THAT(error_from([] { weighted_sampler({1, NAN}, 1); }), HasSubstr("weight 1 of"));
  EXPECT_THAT(error_from([] { weighted_sampler({0, 0}, 1); }), HasSubstr("add up to 0"));
  EXPECT_THAT(error_from([] { weighted_sampler({1, 0}, 2, false); }), HasSubstr("only 1 have"));
  EXPECT_THAT(error_from([] { drawn_by(weighted_sampler({1}, 1), 2, 0); }),
              HasSubstr("made for 1 samples, but the dataset has 2"));
  EXPECT_THAT(error_from([] { mixture_sampler({1}, {1, 1}, 9); }), HasSubstr("1 sizes and 2"));
  EXPECT_THAT(error_from([] { mixture_sampler({1, 0}, {1, 1}, 9); }), HasSubstr("part 1"));
  EXPECT_THAT(error_from([] { mixture_sampler({5, 5}, {1, 1e-3}, 9); }), HasSubstr("gives it 0"));
}

}  // namespace
}  // namespace ddplaunch
