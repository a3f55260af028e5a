#include "tests/integration/on_every_rank/loader_runs.h"
#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/support/error_from.h"
#include "tests/support/numbered_shards.h"

namespace {

using ddplaunch::ShardStream;
using testing::HasSubstr;

ShardStream<torch::data::Example<>> as_examples(const ShardStream<std::int64_t>& numbers) {
  return numbers.map([](std::int64_t number) {
    const auto value = torch::tensor(static_cast<double>(number), torch::kDouble);
    return torch::data::Example<>(value, value);
  });
}

std::vector<double> as_doubles(const std::vector<std::int64_t>& numbers) {
  return {numbers.begin(), numbers.end()};
}

TEST(Streams, UnevenShardsGiveTheSameStepsAtAnyWorldSize) {
  const NumberedShards shards{{1, 0, 7, 2}};
  for (const bool dummy_batches : {false, true}) {
    auto loader =
        ctx().loader(as_examples(shards.stream(/*knows_lengths=*/false)),
                     {.global_batch_size = 4, .dummy_batches = dummy_batches}, {.partitions = 2});
    EXPECT_EQ(steps_of(loader),
              (Steps{{0, 2000, 3000, 3001}, {2001, 2002}, {2003, 2004}, {2005, 2006}}));
    EXPECT_THAT(error_from([&] { loader.size(); }), HasSubstr("loader.size() is unknown"));
    for (auto& batch : loader) {
      const std::int64_t own = loader.slice_size();
      EXPECT_EQ(batch.data.size(0) == own, own > 0 || !dummy_batches);
    }
  }
  auto known = ctx().loader(as_examples(shards.stream(/*knows_lengths=*/true)),
                            {.global_batch_size = 4}, {.partitions = 2});
  EXPECT_EQ(known.size(), 3);
  EXPECT_EQ(steps_of(known),
            (Steps{{0, 2000, 2005, 2006}, {2001, 2002, 3000, 3001}, {2003, 2004}}));
}

TEST(Streams, DropLastEndsTheEpochAtTheFirstShortBatch) {
  for (const bool knows_lengths : {false, true}) {
    auto loader = ctx().loader(as_examples(NumberedShards{{2, 9}}.stream(knows_lengths)),
                               {.global_batch_size = 4, .drop_last = true});
    EXPECT_THAT(steps_of(loader), testing::AllOf(testing::SizeIs(knows_lengths ? 2 : 1),
                                                 testing::Each(testing::SizeIs(4))));
  }
}

TEST(Streams, AShuffledAugmentedStreamIsRepeatable) {
  const NumberedShards shards{{9, 3, 0, 14, 6}};
  for (const bool knows_lengths : {false, true}) {
    const auto noisy = as_examples(shards.stream(knows_lengths)).map([](const auto& sample) {
      return torch::data::Example<>(sample.data + torch::rand({}, torch::kDouble), sample.target);
    });
    const Steps steps = expect_repeatable([&](int workers) {
      return ctx().loader(noisy, {.global_batch_size = 6, .shuffle = true, .workers = workers},
                          {.shuffle_buffer = 8, .partitions = 2});
    });
    std::multiset<double> numbers;
    std::set<double> noises;
    for (const double value : sorted_values(steps)) {
      numbers.insert(std::floor(value));
      noises.insert(std::round(1e9 * (value - std::floor(value))));
    }
    for (const double number : as_doubles(shards.samples())) EXPECT_EQ(numbers.count(number), 2U);
    EXPECT_EQ(noises.size(), 2U * 32U);
  }
}

TEST(Streams, AResumedEpochKeepsItsLayoutAndRefusesOtherShards) {
  const auto make = [](const NumberedShards& shards, std::int64_t batch_size, int partitions) {
    return ctx().loader(as_examples(shards.stream(/*knows_lengths=*/true)),
                        {.global_batch_size = batch_size, .shuffle = true},
                        {.partitions = partitions});
  };
  const Steps whole = steps_of(make({{8, 9}}, 4, 2));
  const SharedDir dir;
  save_after(make({{8, 9}}, 4, 2), 1, dir);
  const auto resume = [&](const NumberedShards& shards, std::int64_t batch_size) {
    return steps_after_restore(make(shards, batch_size, 3), dir.path());
  };
  EXPECT_EQ(resume({{8, 9}}, 4), Steps(whole.begin() + 1, whole.end()));
  EXPECT_THAT(error_from([&] { resume({{8, 9}}, 5); }), HasSubstr("batch size was 4 and is 5"));
  EXPECT_THAT(error_from([&] { resume({{8, 7}}, 4); }), HasSubstr("shard.1 had 9 samples"));
  EXPECT_THAT(error_from([&] { resume({{8, 9, 1}}, 4); }), HasSubstr("its 2 shards had other"));
}

TEST(Streams, DamageFailsEveryRankOrIsSkippedAndCounted) {
  const NumberedShards shards{.lengths = {6, 6, 6}, .damaged_at = {{1, 2}}};
  const auto stream =
      as_examples(shards.stream(/*knows_lengths=*/true).map([](std::int64_t number) {
        if (number == 2004) throw std::runtime_error("a smudge");
        return number;
      }));
  const auto make = [&](int workers, bool skip_damaged = true) {
    return ctx().loader(stream, {.global_batch_size = 3, .workers = workers},
                        {.skip_damaged = skip_damaged});
  };
  EXPECT_THAT(error_from([&] { steps_of(make(2, false)); }),
              HasSubstr("cannot read sample 2 of shard.1: a scratch."));
  expect_repeatable(make);

  std::vector<double> sound = as_doubles(shards.samples());
  std::erase(sound, 2004);
  EXPECT_EQ(sorted_values(steps_of(make(0))), sound);
  const SharedDir dir;
  save_after(make(0), 7, dir);
  auto resumed = make(0);
  steps_after_restore(resumed, dir.path(), 2);
  EXPECT_EQ(resumed.skipped().shards, 1);
  EXPECT_EQ(resumed.skipped().samples, 2);
}

TEST(Streams, RanksThatSeeDifferentShardsAreStopped) {
  const NumberedShards shards{{ctx().rank() == ctx().world_size() - 1 ? 4 : 9}};
  auto loader = ctx().loader(as_examples(shards.stream(false)), {.global_batch_size = 6});
  const bool has_noticed =
      error_from([&] { loader.begin(); }).find("same files") != std::string::npos;
  EXPECT_EQ(ctx().any(has_noticed), ctx().world_size() > 1);
}

// Keeps the even samples of another reader.
struct EvenOnly : ddplaunch::ShardReader<std::int64_t> {
  explicit EvenOnly(std::unique_ptr<ShardReader> its_inner) : inner(std::move(its_inner)) {}
  std::optional<std::int64_t> next() override {
    const auto number = inner->next();
    if (number) inner->next();
    return number;
  }
  std::unique_ptr<ShardReader> inner;
};

TEST(Streams, ReadersCanBeWrappedAndBatchesCollated) {
  const auto all = NumberedShards{{7}}.stream(false).map([](std::int64_t n) { return n + 10; });
  const ShardStream<std::int64_t> even({"shard.0"}, [all](const std::filesystem::path& shard) {
    return std::make_unique<EvenOnly>(all.open(shard));
  });
  auto loader = ctx().loader(even.collate([](const std::vector<std::int64_t>& numbers) {
    return torch::data::TensorExample(torch::tensor(numbers));
  }),
                             {.global_batch_size = 3, .workers = 2});
  loader.begin();  // The threads of a pass that is cut short wait for no one.
  EXPECT_EQ(steps_of(loader, 2), (Steps{{10, 12, 14}, {16}}));
}

TEST(Streams, RefusesWhatCannotWork) {
  const auto refusal = [](const NumberedShards& shards, const ddplaunch::StreamOptions& options) {
    return error_from([&] {
      ctx().loader(as_examples(shards.stream(false)), {.global_batch_size = 4}, options).begin();
    });
  };
  EXPECT_THAT(refusal({}, {}), HasSubstr("has no shards"));
  EXPECT_THAT(refusal({{0, 0}}, {}), HasSubstr("no samples in a whole epoch"));
  EXPECT_THAT(refusal({{5, 5}}, {.partitions = 3}), HasSubstr("Give it 1 to 2"));
  EXPECT_THAT(refusal({{5}}, {.shuffle_buffer = -1}), HasSubstr("shuffle_buffer is -1"));
}

class StreamsInModes : public testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(, StreamsInModes, every_mode(), name_of_mode);

TEST_P(StreamsInModes, UnevenShardsGiveTheGradientsOfOneProcess) {
  ModeTwins twins(GetParam());
  const auto rows = twins.batch(9).cpu();
  const auto stream = NumberedShards{{1, 8}}.stream(false).map(
      [rows](std::int64_t number) { return rows[number == 0 ? 0 : number - 999]; });
  auto loader = ctx().loader(stream, {.global_batch_size = 6, .workers = 1});
  for (const torch::Tensor& own : loader) {
    twins.zero_grad();
    ctx().backward(mean_loss(twins.net->forward(own)), {.weight = loader.slice_size()});
    mean_loss(twins.alone->forward(torch::cat(ctx().all_gather(own)))).backward();
    twins.expect_same_gradients();
  }
}

}  // namespace
