#include "worker/data/stream_pass.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <future>
#include <numeric>
#include <random>

#include "tests/support/error_from.h"
#include "tests/support/numbered_shards.h"
#include "worker/data/permutation.h"

namespace ddplaunch {
namespace {

using StreamSteps = std::vector<std::vector<std::int64_t>>;

struct StreamEpoch {
  StreamSteps steps;
  std::vector<std::vector<PartitionCursor>> cursors;  // After each step.
  ShardDamage damage;
};

struct StreamCase {
  NumberedShards numbered;
  bool knows_lengths;
  StreamLayout layout;
  std::uint64_t seed = 0;
  bool skip_damaged = false;

  detail::Shards shards() const {
    return numbered.stream(knows_lengths)
        .collate([](const std::vector<std::int64_t>&) { return 0; })
        .shards;
  }

  StreamPass::Plan plan() const {
    const auto order = shuffled_indices(numbered.lengths.size(), seed);
    return {
        layout,
        knows_lengths ? cut_shards(layout, order, numbered.lengths) : deal_shards(layout, order),
        std::vector<PartitionCursor>(layout.partitions),
        0,
        seed,
        skip_damaged};
  }

  // All ranks in turn, from the cursors after step `done` of `earlier`.
  StreamEpoch run(int world_size, const StreamEpoch& earlier = {}, std::size_t done = 0,
                  std::size_t max_steps = SIZE_MAX) const {
    const detail::Shards all = shards();
    StreamPass::Plan start = plan();
    if (done > 0) start.cursors = earlier.cursors.at(done - 1);
    std::deque<StreamPass> ranks;
    for (int rank = 0; rank < world_size; ++rank) ranks.emplace_back(all, start, rank, world_size);
    StreamEpoch epoch;
    while (epoch.steps.size() < max_steps) {
      std::vector<std::int64_t> batch;
      for (StreamPass& rank : ranks) {
        StreamStep step = rank.read(std::ssize(epoch.steps));
        if (step.failure) std::rethrow_exception(step.failure);
        for (const auto& row : step.rows) {
          batch.push_back(*static_cast<const std::int64_t*>(row.sample.value.get()));
        }
        std::ranges::copy(step.cursors, start.cursors.begin() + rank.first_partition());
        epoch.damage.merge(step.damage);
      }
      if (batch.empty()) break;
      epoch.steps.push_back(batch);
      epoch.cursors.push_back(start.cursors);
    }
    return epoch;
  }
};

StreamCase random_stream(std::mt19937& random) {
  StreamCase drawn{.numbered = {std::vector<std::int64_t>(1 + random() % 9)},
                   .knows_lengths = random() % 2 == 0,
                   .layout = {.batch_size = 4 + random() % 12, .window = 1 + random() % 7},
                   .seed = random(),
                   .skip_damaged = true};
  for (std::int64_t shard = 0; shard < std::ssize(drawn.numbered.lengths); ++shard) {
    const auto length = static_cast<std::int64_t>(random() % (random() % 3 == 0 ? 3 : 40));
    drawn.numbered.lengths[shard] = length;
    if (length > 0 && random() % 8 == 0) {
      drawn.numbered.damaged_at[shard] = static_cast<std::int64_t>(random()) % length;
    }
  }
  drawn.layout.partitions = static_cast<int>(1 + random() % drawn.layout.batch_size);
  return drawn;
}

TEST(StreamPass, GivesEachSampleOnceAndTheSameStepsAtAnyWorldSizeAndAfterAnyResume) {
  std::mt19937 random(18);
  for (int trial = 0; trial < 150; ++trial) {
    const StreamCase stream = random_stream(random);
    const StreamEpoch alone = stream.run(1);
    std::vector<std::int64_t> seen;
    for (const auto& batch : alone.steps) seen.insert(seen.end(), batch.begin(), batch.end());
    std::ranges::sort(seen);
    ASSERT_EQ(seen, stream.numbered.samples());
    ASSERT_EQ(alone.damage.size(), stream.numbered.damaged_at.size());

    const StreamEpoch first = stream.run(2 + trial % 3);
    ASSERT_EQ(first.steps, alone.steps);
    ASSERT_EQ(first.cursors, alone.cursors);
    for (std::size_t done = 1; done <= alone.steps.size(); ++done) {
      ASSERT_EQ(stream.run(static_cast<int>(1 + random() % 4), first, done).steps,
                StreamSteps(alone.steps.begin() + done, alone.steps.end()));
    }
  }
}

TEST(StreamPass, WithKnownLengthsOnlyTheLastBatchIsShort) {
  std::mt19937 random(19);
  for (int trial = 0; trial < 100; ++trial) {
    StreamCase stream = random_stream(random);
    stream.knows_lengths = true;
    stream.numbered.damaged_at.clear();
    const StreamSteps steps = stream.run(1).steps;
    for (std::size_t step = 0; step + 1 < steps.size(); ++step) {
      ASSERT_EQ(steps[step].size(), stream.layout.batch_size);
    }
  }
}

TEST(StreamPass, RanksReadTheirOwnPartAndAResumeOnlyTheOpenShards) {
  const StreamCase stream{{std::vector<std::int64_t>(64, 100)}, false, {32, 16, 10}};
  const auto reads_in = [&](const auto& work) {
    stream.numbered.counts->read = stream.numbered.counts->opened = 0;
    work();
    return std::pair<std::int64_t, std::int64_t>(stream.numbered.counts->read,
                                                 stream.numbered.counts->opened);
  };
  StreamEpoch whole;
  EXPECT_THAT(reads_in([&] { whole = stream.run(4); }), testing::Pair(6400, 64));
  EXPECT_EQ(reads_in([&] { stream.run(3); }).first, 6400 * 17 / 16);  // Two ranks share one.
  // Each partition is 63 samples into its last shard, and its window ends at 70.
  EXPECT_THAT(reads_in([&] { stream.run(4, whole, 181, 1); }), testing::Pair(16 * 72, 16));
}

TEST(StreamPass, AShardThatIsNotAsLongAsPromisedIsAnError) {
  for (const auto& [promised, problem] :
       {std::pair(6, "sample 5 of shard.0: the shard has fewer"),
        std::pair(4, "sample 4 of shard.0: the shard has more")}) {
    const StreamCase stream{{{5}}, true, {8, 1, 1}};
    const detail::Shards shards = stream.shards();
    StreamPass::Plan plan = stream.plan();
    plan.segments = cut_shards(stream.layout, {0}, {promised});
    const StreamStep step = StreamPass(shards, plan, 0, 1).read(0);
    EXPECT_THAT(error_from([&] {
                  if (step.failure) std::rethrow_exception(step.failure);
                }),
                testing::HasSubstr(problem));
  }
}

TEST(StreamPass, AThreadWaitsForTheStepBeforeItsOwnUnlessCancelled) {
  const StreamCase stream{{{20, 20}}, false, {4, 2, 3}};
  const detail::Shards shards = stream.shards();
  StreamPass pass(shards, stream.plan(), 0, 1);
  auto never = std::async(std::launch::async, [&] { return pass.read(3); });
  auto second = std::async(std::launch::async, [&] { return pass.read(1); });
  pass.read(0);
  EXPECT_EQ(second.get().cursors, stream.run(1).cursors.at(1));
  pass.cancel();
  EXPECT_THAT(never.get().rows, testing::IsEmpty());
}

TEST(StreamPlan, TheDefaultPartitionsEndTogetherIfTheShardsAreEqual) {
  EXPECT_EQ(choose_partitions(64, std::nullopt), 16);
  EXPECT_EQ(choose_partitions(6, std::nullopt), 6);
  EXPECT_EQ(choose_partitions(64, 1), 1);
  EXPECT_EQ(choose_partitions(64, 20), 11);
  EXPECT_EQ(choose_partitions(64, 1000), 16);
  const auto dealt = deal_shards({24, 16}, listed_order(240));
  EXPECT_EQ(dealt.front().size(), 20U);
  EXPECT_EQ(dealt.back().size(), 10U);
}

// Checkpoints depend on this.
TEST(StreamPlan, TheOrderNeverChanges) {
  EXPECT_EQ((StreamCase{{{4, 3, 5}}, false, {5, 2, 3}, 7}.run(1).steps),
            (StreamSteps{{1000, 1001, 1002, 2002, 2000}, {2, 0, 1, 2001, 2004}, {3, 2003}}));
  EXPECT_EQ((StreamCase{{{4, 3, 5}}, true, {5, 2, 3}, 7}.run(1).steps),
            (StreamSteps{{1000, 1001, 1002, 2, 0}, {2002, 2000, 2001, 1, 3}, {2004, 2003}}));
}

}  // namespace
}  // namespace ddplaunch
