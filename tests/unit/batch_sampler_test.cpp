#include "worker/data/batch_sampler.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace ddplaunch {
namespace {

using Samples = std::vector<std::size_t>;

std::vector<Samples> slices_of(const Batching& batching, std::int64_t epoch, int rank,
                               int world_size, std::size_t skipped = 0) {
  std::vector<Samples> slices;
  EpochOrder order(batching, epoch);
  BatchSampler sampler(order, skipped, rank, world_size);
  while (const auto batch = sampler.next()) slices.push_back(batch->own);
  return slices;
}

TEST(BatchSampler, GivesEachSampleOnceAndTheSameStepsAtAnyWorldSize) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 300; ++trial) {
    const Batching batching{.samples = 1 + random() % 70,
                            .global_batch_size = 1 + random() % 20,
                            .drop_last = false,
                            .shuffle = true,
                            .seed = random()};
    const int world_size = 1 + static_cast<int>(random() % 9);
    std::vector<std::vector<Samples>> ranks;
    ranks.reserve(world_size);
    for (int rank = 0; rank < world_size; ++rank) {
      ranks.push_back(slices_of(batching, trial, rank, world_size));
    }
    const std::vector<Samples> alone = slices_of(batching, trial, 0, 1);
    ASSERT_EQ(alone.size(), count_steps(batching, trial));
    ASSERT_EQ(slices_of(batching, trial, 0, 1, alone[0].size()),
              std::vector(alone.begin() + 1, alone.end()));
    Samples seen;
    for (std::size_t step = 0; step < alone.size(); ++step) {
      Samples batch;
      for (const auto& slices : ranks) {
        std::ranges::copy(slices.at(step), std::back_inserter(batch));
      }
      ASSERT_EQ(batch, alone[step]);
      ASSERT_FALSE(ranks.front()[step].empty());
      ASSERT_LE(ranks.front()[step].size() - ranks.back()[step].size(), 1U);
      seen.insert(seen.end(), batch.begin(), batch.end());
    }
    Samples all(batching.samples);
    std::iota(all.begin(), all.end(), 0U);
    std::ranges::sort(seen);
    ASSERT_EQ(seen, all);
  }
}

TEST(BatchSampler, DropsOnlyAShortLastBatch) {
  const auto steps = [](std::size_t samples, bool drop_last) {
    return count_steps({.samples = samples, .global_batch_size = 4, .drop_last = drop_last}, 0);
  };
  EXPECT_EQ(steps(9, false), 3U);
  EXPECT_EQ(steps(9, true), 2U);
  EXPECT_EQ(steps(8, true), 2U);
}

TEST(BatchSampler, ChangesWithTheEpochAndTheSeedAndNotWithTheirSum) {
  const auto order = [](std::uint64_t seed, std::int64_t epoch) {
    const Batching batching{
        .samples = 30, .global_batch_size = 30, .drop_last = false, .shuffle = true, .seed = seed};
    return slices_of(batching, epoch, 0, 1);
  };
  EXPECT_EQ(order(1, 0), order(1, 0));
  EXPECT_NE(order(1, 0), order(1, 1));
  EXPECT_NE(order(1, 0), order(0, 1));
  EXPECT_NE(order(1, 0), order(1 + (std::uint64_t{1} << 40U), 0));
}

TEST(BatchSampler, WithDummyBatchesNoSliceIsShortAndEachSampleCountsOnce) {
  for (const auto& [batch_size, least] : {std::pair(9U, 2U), std::pair(5U, 1U)}) {
    for (std::size_t samples = 2; samples <= batch_size; ++samples) {
      const Batching batching{
          .samples = samples, .global_batch_size = batch_size, .dummy_batches = true};
      EpochOrder order(batching, 0);
      Samples counted;
      for (int rank = 0; rank < 4; ++rank) {
        BatchSampler sampler(order, 0, rank, 4);
        const BatchIndices batch = sampler.next().value_or(BatchIndices());
        EXPECT_GE(batch.own.size(), least);
        if (!batch.is_dummy) std::ranges::copy(batch.own, std::back_inserter(counted));
      }
      EXPECT_EQ(counted, slices_of(batching, 0, 0, 1)[0]);
    }
  }
}

}  // namespace
}  // namespace ddplaunch
