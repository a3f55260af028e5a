#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/integration/on_every_rank/shared_dir.h"
#include "tests/support/error_from.h"

namespace {

using torch::Tensor;

class NonFinite : public testing::TestWithParam<Mode> {
 protected:
  // The last rank's slice has a NaN.
  static Tensor bad_batch(const ModeTwins& twins) {
    Tensor batch = twins.batch(8);
    batch[7][0] = NAN;
    return batch;
  }
};
INSTANTIATE_TEST_SUITE_P(, NonFinite, every_mode(), name_of_mode);

TEST_P(NonFinite, TheStepTheParameterAndTheRankAreNamedAndNothingIsSaved) {
  const SharedDir dir;
  ModeTwins twins(GetParam());
  ddplaunch::SGD optimizer(twins.net->parameters(), 0.1);
  auto checkpoints = ctx().checkpoints(dir.path(), {.every_steps = 1, .keep = 1});
  checkpoints.track("net", twins.net);
  ctx().step();
  const std::int64_t last_good = ctx().steps();
  twins.replicated_backward(bad_batch(twins));
  optimizer.step();
  EXPECT_THAT(
      error_from([] { ctx().step(); }),
      testing::AllOf(
          testing::HasSubstr(c10::str("after step ", last_good + 1, ", parameter '0.weight'")),
          testing::HasSubstr(c10::str("not finite on rank ", ctx().world_size() - 1, "."))));
  checkpoints.restore();
  EXPECT_EQ(ctx().steps(), last_good);
  twins.expect_to_follow();
}

TEST_P(NonFinite, OneValueOfOneShardStopsTheNextBackward) {
  ModeTwins twins(GetParam());
  twins.backward(4);
  const Tensor weight = twins.net->parameters()[3].detach().view(-1);
  const bool has_it = !shards(GetParam()) || ctx().rank() == ctx().world_size() - 1;
  const auto before = weight[-1].item<double>();
  if (has_it) weight[-1] = INFINITY;
  ctx().step();
  ctx().barrier();  // A GPU has then given its result.
  EXPECT_THAT(
      error_from([&] { twins.backward(4); }),
      testing::HasSubstr(c10::str("after step ", ctx().steps(), ", parameter '1.up.weight'")));
  weight[-1] = before;
}

TEST_P(NonFinite, ASkippedStepChangesNothing) {
  ModeTwins twins(GetParam(),
                  [is_first = true](Mode mode) mutable {
                    auto net = three_blocks(mode);
                    std::exchange(is_first, false)
                        ? net->push_back(ddplaunch::SyncBatchNorm(ctx(), 2))
                        : net->push_back(torch::nn::BatchNorm1d(2));
                    net->push_back(torch::nn::Softplus());
                    return net;
                  },
                  {.non_finite = ddplaunch::NonFinite::kSkip});
  ddplaunch::SGD own(twins.net->parameters(),
                     torch::optim::SGDOptions(0.1).momentum(0.9).weight_decay(0.1));
  torch::optim::SGD plain(twins.alone->parameters(),
                          torch::optim::SGDOptions(0.1).momentum(0.9).weight_decay(0.1));
  for (int round = 0; round < 2; ++round) {
    twins.zero_grad();
    twins.replicated_backward(bad_batch(twins));
    twins.replicated_backward(twins.batch(4));  // A good part of a bad step is dropped too.
    ctx().clip_grad_norm(twins.net->parameters(), 1);
    own.step();
    ctx().step();
    EXPECT_TRUE(twins.net->buffers()[0].isfinite().all().item<bool>());
    twins.train(own, plain, 2);
    ctx().step();
  }
  twins.expect_same_weights(1e-8);
}

// In shared memory, ZeRO's update checks each chunk, and ctx.step() relies on that.
TEST(NonFiniteAlone, IsFoundInTheLastChunkOfAnUpdateAndAfterAnUpdate) {
  for (const std::string_view how : {"gradient", "in place", "data"}) {
    const SharedDir dir;
    torch::nn::Module net;
    const Tensor weight = net.register_parameter("weight", torch::zeros({400'000}));
    ctx().replicate(net, {.split = ddplaunch::Split::kState});
    ddplaunch::SGD optimizer(net.parameters(), 0.1);
    auto checkpoints = ctx().checkpoints(dir.path());
    checkpoints.track("net", net);
    const Tensor factors = torch::ones_like(weight);
    if (how == "gradient") factors[-1] = NAN;
    ctx().backward((weight * factors).sum());
    optimizer.step();
    if (how != "gradient") (how == "data" ? weight.data() : weight.detach())[-1] = NAN;
    ctx().step();
    ctx().barrier();  // A GPU has then given its result.
    EXPECT_THAT(error_from([&] {
                  how == "data" ? (void)checkpoints.save() : ctx().backward(weight.sum());
                }),
                testing::HasSubstr(c10::str("after step ", ctx().steps(), ", parameter 'weight'")))
        << how;
    weight.detach().zero_();
  }
}

TEST(NonFiniteAlone, AMaskOfMinusInfinityMayBeTrained) {
  torch::nn::Module net;
  const Tensor scores = net.register_parameter("scores", torch::tensor({1.F, 2.F, -INFINITY}));
  ctx().replicate(net);
  ddplaunch::SGD optimizer(net.parameters(), 0.1);
  for (int step = 0; step < 3; ++step) {
    ctx().backward(scores.logsumexp(0));
    optimizer.step();
    ctx().step();
  }
  EXPECT_LT(scores[0].item<float>(), 1);
}

TEST(NonFiniteAlone, TheLastFiniteCheckpointIsNeverRemoved) {
  const SharedDir dir;
  Mlp net;
  net.register_buffer("mask", torch::full({2}, -INFINITY));
  ctx().replicate(net, {.non_finite = ddplaunch::NonFinite::kIgnore});
  auto checkpoints = ctx().checkpoints(dir.path(), {.every_steps = 1, .keep = 2});
  checkpoints.track("net", net);
  const std::int64_t first = ctx().steps();
  for (int step = 1; step <= 7; ++step) {
    ctx().backward(mean_loss(net.forward(five_wide(2))));
    if (step > 3) net.hidden->bias.detach()[step] = NAN;
    ctx().step();
    checkpoints.save_if_best(step, ddplaunch::Best::kMax);
  }
  checkpoints.wait();
  std::vector<std::string> left;
  for (const auto& entry : std::filesystem::directory_iterator(dir.path())) {
    left.push_back(entry.path().filename());
  }
  const auto step = [&](int number) { return testing::EndsWith(c10::str("0", first + number)); };
  EXPECT_THAT(
      left, testing::UnorderedElementsAre(".lock", step(3), step(6), step(7), "best-3", "best-7"));
}

}  // namespace
