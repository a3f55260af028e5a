#include "tests/integration/on_every_rank/rank_test.h"

namespace {

// Trainers of release 0.3 may declare these as constants, so they can never hold a function.
[[maybe_unused]] constexpr std::tuple<ddplaunch::LoaderOptions, ddplaunch::CheckpointOptions,
                                      ddplaunch::ExportOptions, ddplaunch::ReplicaOptions,
                                      ddplaunch::LossScalerOptions> kLiteralOptions;

TEST(Context, KnowsItsPlace) {
  const auto ranks = torch::stack(ctx().all_gather(torch::tensor(ctx().rank())));
  EXPECT_TRUE(near(ranks, torch::arange(ctx().world_size()), 0));
  const char* on_this_node = std::getenv("LOCAL_WORLD_SIZE");
  ASSERT_NE(on_this_node, nullptr);
  EXPECT_EQ(ctx().local_rank(), ctx().rank() % std::stoi(on_this_node));
  EXPECT_EQ(ctx().sum(ctx().is_main()), 1);
  EXPECT_TRUE(ctx().device().is_cpu() || ctx().device().index() == ctx().local_rank());
}

TEST(Context, SeedsRankZeroAsOneProcessAndEveryOtherRankApart) {
  const auto draw = [] {
    return torch::rand(1, torch::dtype(torch::kDouble).device(ctx().device()));
  };
  ctx().seed(7 + ctx().rank());  // Rank 0's counts.
  const auto first = torch::cat(ctx().all_gather(draw()));
  ctx().seed(8);
  const auto second = torch::cat(ctx().all_gather(draw()));
  EXPECT_EQ(std::get<0>(torch::_unique(torch::cat({first, second}))).numel(),
            2 * ctx().world_size());

  torch::manual_seed(7);
  EXPECT_TRUE(near(draw()[0], first[0], 0));
  ctx().seed(7);
  EXPECT_TRUE(near(draw()[0], first[ctx().rank()], 0));
}

TEST(Context, SharesOneGeneratorThatTheSeedResets) {
  ctx().seed(3);
  const auto first = shared_randn({4});
  EXPECT_TRUE(same_bits_on_all_ranks(first));
  EXPECT_FALSE(shared_randn({4}).equal(first));
  ctx().seed(3);
  EXPECT_TRUE(near(shared_randn({4}), first, 0));
}

TEST(Context, CountsSteps) {
  const std::int64_t before = ctx().steps();
  ctx().step();
  EXPECT_EQ(ctx().steps(), before + 1);
}

}  // namespace
