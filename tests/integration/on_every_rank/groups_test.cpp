// The calls of a Group, in groups of different sizes whose ranks are in another order.

#include "tests/integration/on_every_rank/twins.h"
#include "tests/support/error_from.h"

namespace {

using ddplaunch::Op;
using testing::HasSubstr;

// Every third rank is in one group, and the rest in the other. The highest rank comes first.
class Groups : public testing::Test {
 protected:
  static bool color_of(int rank) { return rank % 3 == 0; }
  static const ddplaunch::Group& group() {
    static const ddplaunch::Group only =
        ctx().split(color_of(ctx().rank()) ? -7 : 7, -ctx().rank());
    return only;
  }
  static std::vector<int> members() {
    std::vector<int> ranks;
    for (int rank = ctx().world_size(); rank-- > 0;) {
      if (color_of(rank) == color_of(ctx().rank())) ranks.push_back(rank);
    }
    return ranks;
  }
  static torch::Tensor values_of(int rank, std::int64_t rows) {
    return (torch::arange(rows * 3).view({rows, 3}) % 17 + 20 * rank)
        .to(ctx().device(), torch::kFloat);
  }
  static torch::Tensor sum_of_members(std::int64_t rows) {
    auto sum = torch::zeros({rows, 3}, ctx().device());
    for (const int rank : members()) sum += values_of(rank, rows);
    return sum;
  }
};

TEST_F(Groups, HaveTheContextsCollectives) {
  EXPECT_EQ(group().size(), members().size());
  EXPECT_EQ(members().at(group().rank()), ctx().rank());
  for (const std::int64_t rows : {1, 50'001}) {
    const auto sum = values_of(ctx().rank(), rows);
    group().all_reduce(sum);
    EXPECT_TRUE(near(sum, sum_of_members(rows), 0));
    const auto copied = values_of(ctx().rank(), rows);
    group().broadcast(copied, group().size() - 1);
    EXPECT_TRUE(near(copied, values_of(members().back(), rows), 0));
  }
  const auto parts = group().all_gather(values_of(ctx().rank(), ctx().rank()));
  for (std::size_t member = 0; member < parts.size(); ++member) {
    EXPECT_TRUE(near(parts[member], values_of(members()[member], members()[member]), 0));
  }
  // One group makes more calls than the other.
  for (int call = 0; call < (color_of(ctx().rank()) ? 3 : 0); ++call) group().barrier();
  EXPECT_EQ(group().sum(1), group().size());
  EXPECT_EQ(group().mean(ctx().rank(), group().rank() == 0 ? 2 : 0), members()[0]);
  EXPECT_EQ(group().any(ctx().is_main()), color_of(ctx().rank()));
}

TEST_F(Groups, ReduceScatterGivesEachRankItsRows) {
  for (const std::int64_t rows : {0, 1, 12, 50'001}) {
    const auto expected = sum_of_members(rows).tensor_split(group().size()).at(group().rank());
    const auto own = values_of(ctx().rank(), rows);
    EXPECT_TRUE(near(group().reduce_scatter(own.t().contiguous().t()), expected, 0)) << rows;
    EXPECT_TRUE(near(group().reduce_scatter(own.to(torch::kShort)), expected.to(torch::kShort), 0));
    EXPECT_TRUE(near(group().reduce_scatter(own, Op::kMean), expected / group().size(), 1e-4));
    EXPECT_TRUE(near(own, values_of(ctx().rank(), rows), 0));
  }
}

TEST_F(Groups, AllToAllTakesAnyShapes) {
  const auto message = [](int from, int to) {
    return values_of(10 * from + to, (from + 2 * to) % 3 * 20'001L).to(torch::kBFloat16).t();
  };
  std::vector<torch::Tensor> sent;
  for (const int rank : members()) sent.push_back(message(ctx().rank(), rank));
  const auto received = group().all_to_all(sent);
  EXPECT_EQ(received.size(), sent.size());
  for (std::size_t member = 0; member < received.size(); ++member) {
    EXPECT_TRUE(near(received[member], message(members()[member], ctx().rank()), 0));
    EXPECT_EQ(received[member].device(), ctx().device());
  }
}

TEST_F(Groups, AMessagePassesDownTheRanksWhileOthersGoOn) {
  for (const std::int64_t rows : {0, 50'001}) {
    const auto sum = torch::zeros({3, rows}, ctx().device()).t();
    if (group().rank() > 0) group().receive(sum, group().rank() - 1);
    sum.add_(values_of(ctx().rank(), rows));
    if (group().rank() + 1 < group().size()) group().send(sum, group().rank() + 1);
    group().broadcast(sum, group().size() - 1);
    EXPECT_TRUE(near(sum, sum_of_members(rows), 0));
  }
}

TEST_F(Groups, PassGradientsBetweenTheirMembers) {
  Twins<Mlp> twins;
  const auto all = shared_randn({ctx().world_size(), 5});
  const auto own = twins.net.forward(all[ctx().rank()]);
  const auto others = torch::stack(group().all_gather_with_grad(own)).square().sum(0);
  ctx().backward((own * others * group().all_reduce_with_grad(own)).sum());

  const auto outputs = twins.alone.forward(all);
  const auto colors = (torch::arange(ctx().world_size(), ctx().device()) % 3).eq(0);
  const auto together = colors.unsqueeze(0).eq(colors.unsqueeze(1)).to(torch::kFloat);
  (outputs * together.mm(outputs.square()) * together.mm(outputs)).sum(1).mean().backward();
  twins.expect_same_gradients(1e-4);
}

TEST_F(Groups, RefuseWhatCannotWork) {
  const auto one = torch::ones({1});
  EXPECT_THAT(error_from([&] { group().send(one, group().rank()); }), HasSubstr("another rank"));
  EXPECT_THAT(error_from([&] { group().receive(one, group().size()); }), HasSubstr("a group of"));
  EXPECT_THAT(error_from([&] { return group().all_to_all({}); }), HasSubstr("one for each rank"));
  EXPECT_THAT(error_from([&] { return group().reduce_scatter(one[0]); }), HasSubstr("no scalar"));
  ctx().replicate(torch::nn::Linear(1, 1));
  EXPECT_THAT(error_from([] { ctx().init_mesh(); }), HasSubstr("comes too late"));
}

}  // namespace
