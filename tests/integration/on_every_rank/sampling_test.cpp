// Token files, samplers, token budgets and the generators of samples.

#include <numeric>

#include "tests/integration/on_every_rank/loader_runs.h"
#include "tests/support/error_from.h"
#include "tests/support/source_file.h"

namespace {

namespace data = torch::data;
using testing::HasSubstr;

// Each sample's `data` is its index, plus `first`.
struct Indexed : data::Dataset<Indexed> {
  explicit Indexed(std::size_t its_count, std::size_t its_first = 0)
      : count(its_count), first(its_first) {}

  data::Example<> get(std::size_t index) override {
    const auto value = torch::tensor(static_cast<double>(first + index), torch::kDouble);
    return {value, value};
  }
  std::optional<std::size_t> size() const override { return count; }

  std::size_t count;
  std::size_t first;
};

std::vector<double> counting_from(double first, std::size_t count) {
  std::vector<double> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

// Every rank has its own copy, as the nodes of a cluster may.
class SamplingTokens : public testing::Test {
 protected:
  std::filesystem::path write(const std::string& name, int first, std::size_t count) const {
    std::vector<std::uint16_t> tokens(count);
    std::iota(tokens.begin(), tokens.end(), first);
    return scratch_.write(name, {reinterpret_cast<const char*>(tokens.data()), 2 * count});
  }

  ScratchDir scratch_;
  std::vector<std::filesystem::path> files_{write("a.bin", 0, 13), write("short.bin", 50, 3),
                                            write("b.bin", 100, 12)};
};

TEST_F(SamplingTokens, NoSampleCrossesFilesAndTargetsAreOneAhead) {
  ddplaunch::TokenDataset tokens(files_, 3);
  std::vector<double> expected = counting_from(0, 12);
  std::ranges::copy(counting_from(100, 9), std::back_inserter(expected));
  EXPECT_EQ(tokens.size(), 7U);
  EXPECT_TRUE(near(tokens.get(4).target, torch::arange(101, 104), 0));
  EXPECT_THAT(error_from([&] { tokens.get(7); }), HasSubstr("has no sample 7"));
  for (auto& batch : ctx().loader(tokens, {.global_batch_size = 6})) {
    EXPECT_TRUE(near(batch.target, batch.data + 1, 0));
    EXPECT_EQ(batch.data.size(1), 3);
  }
  const Steps steps = expect_repeatable([&](int workers) {
    return ctx().loader(tokens, {.global_batch_size = 3, .shuffle = true, .workers = workers});
  });
  EXPECT_EQ(sorted_values({steps.begin(), steps.begin() + 3}), expected);
}

TEST_F(SamplingTokens, ABadFileIsNamedOrSkippedAndCounted) {
  files_.push_back(scratch_.path() / "missing.bin");
  EXPECT_THAT(error_from([&] { ddplaunch::TokenDataset(files_, 3); }),
              HasSubstr("missing.bin: No such file"));
  files_.insert(files_.begin(), scratch_.write("odd.bin", "abc"));
  EXPECT_THAT(error_from([&] { ddplaunch::TokenDataset(files_, 3); }),
              HasSubstr("odd.bin: it ends at byte 3"));
  const ddplaunch::TokenDataset rest(files_, 3, {.skip_damaged = true});
  EXPECT_EQ(rest.skipped_files(), 2);
  EXPECT_EQ(rest.size(), 7U);

  const std::vector headless{write("raw.npy", 0, 10)};
  EXPECT_THAT(error_from([&] { ddplaunch::TokenDataset(headless, 2); }), HasSubstr("raw_dtype"));
  EXPECT_EQ(ddplaunch::TokenDataset(headless, 2, {.raw_dtype = torch::kInt32}).size(), 2U);
  EXPECT_THAT(error_from([&] { ddplaunch::TokenDataset({files_[1]}, 13); }),
              HasSubstr("lower the sequence length"));
}

TEST_F(SamplingTokens, FilesInAnotherOrderAreRefusedOnAnotherRankAndInAResumedEpoch) {
  const auto make = [&] {
    return ctx().loader(ddplaunch::TokenDataset(files_, 3), {.global_batch_size = 3});
  };
  const SharedDir dir;
  save_after(make(), 1, dir);
  std::ranges::reverse(files_);
  EXPECT_THAT(error_from([&] { steps_after_restore(make(), dir.path()); }),
              HasSubstr("now has another order"));
  if (ctx().is_main()) std::ranges::reverse(files_);
  EXPECT_EQ(error_from(make).find("files, in their order") == std::string::npos, ctx().is_main());
}

TEST(Sampling, TenBillionSamplesAreShuffledAndResumed) {
  const auto make = [] {
    return ctx().loader(Indexed(10'000'000'000), {.global_batch_size = 4, .shuffle = true});
  };
  auto unbroken = make();
  auto second = unbroken.begin();
  const auto expected = global_batch(unbroken, (++second)->data);
  const SharedDir dir;
  save_after(make(), 1, dir);
  auto resumed = make();
  EXPECT_TRUE(ctx().checkpoints(dir.path()).track("loader", resumed).restore());
  auto next = resumed.begin();
  EXPECT_EQ(global_batch(resumed, next->data), expected);
  EXPECT_EQ(resumed.size(), 2'500'000'000);
}

// Release 0.3 has saved the fixture after one step, and has then printed these first samples.
TEST(Sampling, ARunOfRelease03KeepsItsOrderAlsoAfterAnotherSave) {
  const auto all = torch::arange(1'100'000);
  const SharedDir dir;
  const auto first_samples = [&](const std::filesystem::path& from, bool saves) {
    auto loader =
        ctx().loader(all, all, {.global_batch_size = 366'666, .shuffle = true, .drop_last = true});
    EXPECT_TRUE(ctx().checkpoints(from, {.read_only = true}).track("loader", loader).restore());
    auto checkpoints = ctx().checkpoints(dir.path());
    if (saves) checkpoints.track("loader", loader).save();
    checkpoints.wait();
    std::vector<std::int64_t> firsts;
    for ([[maybe_unused]] const auto epoch : loader.epochs(2)) {
      for (auto& batch : loader) {
        firsts.push_back(ctx().all_gather(batch.data[0])[0].item<std::int64_t>());
      }
    }
    return firsts;
  };
  const std::vector<std::int64_t> expected{1013567, 24965, 674815, 532243, 455744};
  EXPECT_EQ(first_samples(source_file("tests/fixtures/loader-0.3"), true), expected);
  EXPECT_EQ(first_samples(dir.path(), false), expected);
}

TEST(Sampling, ASamplerOfOnesOwnMayDrawFromLibTorch) {
  const auto some = [](const ddplaunch::Epoch& epoch) {
    const auto order = torch::randperm(static_cast<std::int64_t>(epoch.dataset_size));
    const auto* first = order.const_data_ptr<std::int64_t>();
    return std::vector<std::size_t>(first, first + 7 + 4 * epoch.number);
  };
  const auto make = [&](int workers) {
    return ctx().loader(Indexed(30), {.global_batch_size = 3, .workers = workers},
                        {.sampler = some});
  };
  EXPECT_EQ(sorted_values(expect_repeatable(make)).size(), 7U + 11U);
  auto loader = make(0);
  for (const auto epoch : loader.epochs(2)) EXPECT_EQ(loader.size(), 3 + epoch);

  const SharedDir dir;
  save_after(make(0), 1, dir);
  EXPECT_THAT(error_from([&] {
                steps_after_restore(ctx().loader(Indexed(30), {.global_batch_size = 3}),
                                    dir.path());
              }),
              HasSubstr("now has another order"));
}

TEST(Sampling, ASamplerThatDiffersBetweenRanksIsRefused) {
  const auto by_rank = [](const ddplaunch::Epoch&) {
    return std::vector<std::size_t>(5, ctx().rank());
  };
  auto loader = ctx().loader(Indexed(30), {.global_batch_size = 3}, {.sampler = by_rank});
  EXPECT_THAT(error_from([&] { loader.begin(); }),
              HasSubstr(ctx().world_size() > 1 ? "different orders" : "nothing was thrown"));
}

TEST(Sampling, DatasetsOfDifferentTypesAreMixedByWeight) {
  const auto negate = data::transforms::TensorLambda<>([](const torch::Tensor& x) { return -x; });
  ddplaunch::ConcatDataset both;
  both.add(Indexed(2, 1).map(negate)).add(Indexed(0)).add(Indexed(6));
  const auto values = sorted_values(expect_repeatable([&](int workers) {
    return ctx().loader(both, {.global_batch_size = 4, .workers = workers},
                        {.sampler = ddplaunch::mixture_sampler(both.sizes(), {2, 0, 1}, 9)});
  }));
  std::vector<double> expected(6, -2);
  expected.resize(12, -1);
  std::ranges::copy(counting_from(0, 6), std::back_inserter(expected));
  EXPECT_EQ(values, expected);
}

TEST(Sampling, ATokenBudgetMakesBatchesOfAnySize) {
  const ddplaunch::TokenBudget budget{
      .tokens = 12, .length_of = [](std::size_t index) { return index; }, .buckets = {3, 6, 12}};
  for (const bool dummy_batches : {false, true}) {
    const Steps steps = expect_repeatable([&](int workers) {
      return ctx().loader(Indexed(10),
                          {.shuffle = true, .workers = workers, .dummy_batches = dummy_batches},
                          {.token_budget = budget});
    });
    std::vector<std::size_t> sizes;
    sizes.reserve(steps.size() / 2);
    for (std::size_t step = 0; step < steps.size() / 2; ++step) sizes.push_back(steps[step].size());
    EXPECT_THAT(sizes, testing::UnorderedElementsAre(4, 2, 1, 1, 1, 1));
  }
}

TEST(Sampling, EachSampleHasAGeneratorThatNoRankOrBatchSizeChanges) {
  const auto noise = data::transforms::TensorLambda<>(
      [](const torch::Tensor& x) { return x + torch::rand({}, torch::kDouble); });
  const auto noisy = Indexed(1).map(noise).map(data::transforms::Stack<>());
  const ddplaunch::SamplingOptions repeated{.sampler = ddplaunch::weighted_sampler({1}, 10),
                                            .generator_per_sample = true};
  const auto make = [&](int workers, std::int64_t batch_size = 4) {
    return ctx().loader(noisy, {.global_batch_size = batch_size, .workers = workers}, repeated);
  };
  const auto values = sorted_values(expect_repeatable(make));
  EXPECT_EQ(std::set(values.begin(), values.end()).size(), 20U);
  // Every sample now has another rank or another row.
  EXPECT_EQ(sorted_values(steps_of(make(0, 7), 2)), values);
}

}  // namespace
