// What is particular to Sharded: the blocks that it can hold, and those that it refuses.

#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/integration/on_every_rank/tcp_bytes.h"
#include "tests/support/error_from.h"

namespace {

using ddplaunch::Sharded;
using testing::AllOf;
using testing::HasSubstr;

TEST(Sharded, KeepsAShardOfRankZerosWeights) {
  const torch::nn::Linear block(5, 7);
  const auto mains = block->weight.detach().clone();
  ctx().broadcast(mains);
  Sharded sharded(ctx(), block);
  const auto shard = sharded->named_parameters()["weight"];
  EXPECT_LE(shard.storage().nbytes(), 4 * (35 / shard_ranks() + 1));
  EXPECT_TRUE(joined(shard, mains).equal(mains));
  EXPECT_EQ(block->weight.storage().nbytes(), 0);
  sharded(torch::ones({2, 5}));
  EXPECT_EQ(block->weight.storage().nbytes(), 0);
}

TEST(Sharded, ARankReceivesOnlyItsShard) {
  const torch::nn::Linear block(1024, 1024);
  const std::int64_t before = bytes_received_over_tcp();
  ASSERT_TRUE(before > 0 || ctx().world_size() == 1)
      << "this system does not count a socket's bytes";
  const Sharded sharded(ctx(), block);
  EXPECT_LT(bytes_received_over_tcp() - before, (4 << 20) / ctx().world_size() + (64 << 10));
}

TEST(Sharded, BlocksInAnyOrderTwiceAndWithEvaluationBetween) {
  ModeTwins twins(Mode::kSharded);
  const auto run = [](torch::nn::Sequential& net, torch::Tensor x, const std::vector<int>& order) {
    for (const int layer : order) x = (net->begin() + layer)->forward(x);
    return x;
  };
  for (const auto& order : std::vector<std::vector<int>>{
           {0, 1, 2, 3, 4}, {0, 3, 2, 1, 4}, {0, 1, 2, 2, 3, 1, 2, 4}, {0, 1, 2, 3, 4}}) {
    twins.zero_grad();
    const auto all = twins.batch(3);
    const auto rows = own_rows(all);
    ctx().backward(mean_loss(run(twins.net, rows, order)), {.weight = rows.size(0)});
    mean_loss(run(twins.alone, all, order)).backward();
    {
      // It leaves block 2 half gathered, with weights that the step is about to change.
      const c10::InferenceMode inference;
      EXPECT_TRUE(near(run(twins.net, all, {0, 1}), run(twins.alone, all, {0, 1}), 1e-10));
    }
    if (order.size() == 5) {
      for (const auto& net : {twins.net, twins.alone}) {
        torch::optim::SGD(net->parameters(), 0.1).step();
      }
    } else {
      twins.expect_same_gradients();
    }
    const torch::NoGradGuard no_grad;
    const auto middle = shared_randn({3, 7}).to(torch::kDouble);
    EXPECT_TRUE(near(run(twins.net, middle, {2, 3}), run(twins.alone, middle, {2, 3}), 1e-10));
  }
}

TEST(Sharded, TwoGraphsAtOnceAndOneTwice) {
  ModeTwins twins(Mode::kSharded);
  const auto first = twins.batch(8);
  const auto second = twins.batch(9);
  const auto kept = mean_loss(twins.net->forward(own_rows(first)));
  twins.replicated_backward(second);
  ctx().backward(kept, {.weight = own_rows(first).size(0), .retain_graph = true});
  ctx().backward(kept, {.weight = own_rows(first).size(0)});
  (2 * mean_loss(twins.alone->forward(first)) + mean_loss(twins.alone->forward(second))).backward();
  twins.expect_same_gradients();
}

// With a default argument, several outputs, a view of a weight among them, and a loss on the side.
struct Awkward : torch::nn::Module {
  torch::nn::Linear layer = register_module("layer", torch::nn::Linear(5, 5));
  torch::Tensor table = register_parameter("table", torch::randn({3, 5}));
  torch::Tensor side_loss;

  std::tuple<torch::Tensor, std::vector<torch::Tensor>, int> forward(const torch::Tensor& x,
                                                                     double gain = 2) {
    auto output = layer(x) * gain;
    side_loss = layer(output).square().mean();
    return {output, {table[1], x.argmax(1)}, 7};
  }
};

TEST(Sharded, AnAwkwardBlock) {
  const auto block = std::make_shared<Awkward>();
  Awkward alone;
  alone.to(ctx().device());
  Sharded sharded(ctx(), block);
  ctx().replicate(sharded);
  const auto own = sharded->named_parameters();
  for (const auto& plain : alone.named_parameters()) {
    plain->detach().copy_(joined(own[plain.key()], *plain));
  }
  const auto loss_of = [](auto outputs, const Awkward& inner) {
    return mean_loss(std::get<0>(outputs).relu() * std::get<1>(outputs)[0]) + inner.side_loss;
  };
  const auto all = five_wide(9);
  ctx().backward(loss_of(sharded(own_rows(all)), *block), {.weight = own_rows(all).size(0)});
  loss_of(alone.forward(all), alone).backward();
  for (const auto& plain : alone.named_parameters()) {
    EXPECT_TRUE(near(joined(own[plain.key()].grad(), *plain), plain->grad(), 1e-5)) << plain.key();
  }
}

TEST(Sharded, BuffersAndTrainingModeReachTheBlock) {
  const torch::nn::BatchNorm1d block(5);
  Sharded sharded(ctx(), block);
  ctx().replicate(sharded);
  ctx().backward(sharded(five_wide(4) + 10 + ctx().rank()).sum());
  EXPECT_TRUE(same_bits_on_all_ranks(block->running_mean));
  EXPECT_GT(sharded->named_buffers()["running_mean"].min().item<double>(), 0.5);
  sharded->eval();
  EXPECT_FALSE(block->is_training());
}

TEST(Sharded, RefusesATiedWeightByName) {
  const torch::nn::Linear tied(5, 5);
  const Sharded first(ctx(), torch::nn::Sequential(tied));
  EXPECT_THAT(error_from([&] { Sharded(ctx(), torch::nn::Sequential(torch::nn::Tanh(), tied)); }),
              AllOf(HasSubstr("'1.weight'"), HasSubstr("'0.weight'"), HasSubstr("tied across")));
  EXPECT_THAT(error_from([&] { ctx().replicate(torch::nn::Sequential(first, tied)); }),
              AllOf(HasSubstr("'1.weight'"), HasSubstr("'0.weight' of sharded block")));
  EXPECT_THAT(error_from([&] { torch::linear(torch::ones({5}), tied->weight); }),
              AllOf(HasSubstr("'0.weight'"), HasSubstr("outside its block's forward")));
}

TEST(Sharded, RefusesWhatElseCannotWork) {
  const Sharded inner(ctx(), Residual());
  EXPECT_THAT(error_from([&] { Sharded(ctx(), torch::nn::Sequential(inner)); }),
              AllOf(HasSubstr("'0.gain'"), HasSubstr("one Sharded inside another")));

  const Residual replicated;
  ctx().replicate(replicated);
  EXPECT_THAT(error_from([&] { Sharded(ctx(), replicated); }), HasSubstr("replicated already"));

  Sharded renorming(ctx(), torch::nn::Embedding(torch::nn::EmbeddingOptions(4, 3).max_norm(0.1)));
  EXPECT_THAT(error_from([&] { renorming(torch::arange(4)); }),
              AllOf(HasSubstr("'weight'"), HasSubstr("changed by the block's forward")));

  Sharded block(ctx(), Residual());
  const auto input = torch::ones({2, 7}).requires_grad_();
  EXPECT_THAT(error_from([&] { torch::autograd::grad({block(input).sum()}, {input}); }),
              HasSubstr("Call ctx.backward(loss)"));
}

}  // namespace
