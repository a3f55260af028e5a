// Autocast, loss scaling and the exchange in bfloat16.

#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/integration/on_every_rank/shared_dir.h"
#include "tests/support/error_from.h"

namespace {

using testing::HasSubstr;

class Precision : public testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(, Precision, testing::Values(Mode::kWhole, Mode::kSplit, Mode::kSharded),
                         name_of_mode);

torch::Dtype dtype_of_a_product() { return five_wide(5).mm(five_wide(5)).scalar_type(); }

TEST(PrecisionScope, NestsAndEnds) {
  {
    const auto outer = ctx().autocast(torch::kBFloat16);
    for (const auto dtype : {torch::kHalf, torch::kFloat}) {
      const auto inner = ctx().autocast(dtype);
      EXPECT_EQ(dtype_of_a_product(), dtype);
    }
    EXPECT_EQ(dtype_of_a_product(), torch::kBFloat16);
  }
  EXPECT_EQ(dtype_of_a_product(), torch::kFloat);
  EXPECT_THAT(error_from([] { (void)ctx().autocast(torch::kDouble); }), HasSubstr("kBFloat16"));
}

TEST(PrecisionScope, ForwardSeesEachStepsWeights) {
  torch::nn::Linear net(5, 2);
  ctx().replicate(net);
  const auto input = five_wide(4);
  const auto expect_fresh = [&] {
    const auto with_cache = net(input);
    EXPECT_TRUE(with_cache.equal(torch::linear(input, net->weight.detach(), net->bias.detach())));
  };
  for (int scope = 0; scope < 2; ++scope) {
    const auto casts = ctx().autocast(torch::kBFloat16);
    expect_fresh();
    ctx().backward(net(input).sum());
    torch::optim::SGD(net->parameters(), 1).step();
    expect_fresh();
    ddplaunch::SGD(net->parameters(), 1).step();
    expect_fresh();
    net->weight.detach().add_(100);
  }
}

TEST_P(Precision, AutocastFollowsOneProcess) {
  for (const auto& [dtype, tolerance] : {std::pair(torch::kBFloat16, 2e-2), {torch::kHalf, 2e-3}}) {
    ModeTwins twins(GetParam(), three_blocks, {}, torch::kFloat);
    const auto casts = ctx().autocast(dtype);
    EXPECT_EQ(twins.net->forward(twins.batch(2)).scalar_type(), dtype);
    twins.expect_to_follow(tolerance);
  }
}

TEST_P(Precision, TheScaleIsOffAgainInEveryGradient) {
  ModeTwins twins(GetParam());
  auto scaler = ctx().loss_scaler({.initial_scale = 1000});
  const auto all = twins.batch(14);
  for (const int half : {0, 1}) {
    const auto rows = own_rows(all.chunk(2)[half]);
    scaler.backward(mean_loss(twins.net->forward(rows)),
                    {.weight = rows.size(0), .sync = half == 1});
  }
  mean_loss(twins.alone->forward(all)).backward();
  twins.expect_same_gradients();

  const auto input = twins.batch(1).requires_grad_();  // It is in no replica.
  ctx().backward(twins.net->forward(input).sum());
  const auto unscaled = std::exchange(input.mutable_grad(), {});
  scaler.backward(twins.net->forward(input).sum());
  EXPECT_TRUE(near(std::exchange(input.mutable_grad(), {}), unscaled, 1e-10));
}

TEST_P(Precision, ScalingSavesGradientsThatHalfWouldLose) {
  ModeTwins twins(GetParam(), three_blocks, {}, torch::kFloat);
  const auto all = twins.batch(12);
  (1e-8 * mean_loss(twins.alone->forward(all))).backward();
  const double exact = torch::nn::utils::clip_grad_norm_(twins.alone->parameters(), 1);
  for (const double scale : {1.0, 1e8}) {
    twins.net->zero_grad();
    const auto casts = ctx().autocast(torch::kHalf);
    const auto loss = 1e-8 * mean_loss(twins.net->forward(own_rows(all)).to(torch::kFloat));
    ctx().loss_scaler({.initial_scale = scale}).backward(loss);
    EXPECT_NEAR(ctx().clip_grad_norm(twins.net->parameters(), 1) / exact, scale == 1 ? 0 : 1, 0.01);
  }
}

TEST_P(Precision, AllRanksSkipWhenOneShardOverflows) {
  ModeTwins twins(GetParam());
  ddplaunch::SGD own(twins.net->parameters(), 0.1);
  torch::optim::SGD plain(twins.alone->parameters(), 0.1);
  auto scaler = ctx().loss_scaler({.initial_scale = 8, .growth_steps = 2});
  // Only rank 0 has a shard of it.
  const auto gain = twins.net->named_parameters()["2.gain"];
  for (const auto& [overflows, scale] : {std::pair(false, 8), {true, 4}, {false, 4}, {false, 8}}) {
    twins.zero_grad(/*set_to_none=*/false);
    const auto all = twins.batch(12);
    scaler.backward(mean_loss(twins.net->forward(own_rows(all))));
    mean_loss(twins.alone->forward(all)).backward();
    if (overflows) gain.grad().div_(0);
    ctx().clip_grad_norm(twins.net->parameters(), 1e9);
    EXPECT_EQ(scaler.step(own), !overflows);
    EXPECT_EQ(scaler.scale(), scale);
    if (!overflows) plain.step();
    twins.expect_same_weights();
  }
}

TEST(PrecisionScaler, ComesBackFromACheckpointAndGivesUpOnNaN) {
  const SharedDir dir;
  torch::nn::Linear net(5, 2);
  ctx().replicate(net);
  ddplaunch::SGD optimizer(net->parameters(), 0.1);
  const auto step = [&](ddplaunch::LossScaler& scaler, double factor) {
    optimizer.zero_grad();
    scaler.backward(net(five_wide(2)).sum() * factor);
    return scaler.step(optimizer);
  };
  auto scaler = ctx().loss_scaler({.initial_scale = 16, .growth_steps = 2});
  auto checkpoints = ctx().checkpoints(dir.path());
  checkpoints.track("scaler", scaler);
  step(scaler, NAN);
  step(scaler, 1);
  checkpoints.save();
  scaler = ctx().loss_scaler({.growth_steps = 2});
  checkpoints.restore();
  EXPECT_EQ(scaler.scale(), 8);
  step(scaler, 1);
  EXPECT_EQ(scaler.scale(), 16);

  EXPECT_THAT(error_from([&] {
                for (int tries = 0; tries < 20; ++tries) step(scaler, NAN);
              }),
              HasSubstr("no step would ever be taken"));
  EXPECT_THAT(error_from([] { (void)ctx().loss_scaler({.initial_scale = 0}); }),
              HasSubstr("2^-10"));
}

TEST_P(Precision, AnExchangeInBFloat16RoundsToIt) {
  ModeTwins(GetParam(), three_blocks, {.exchange_bfloat16 = true}, torch::kFloat)
      .expect_to_follow(5e-3);

  const auto build = [](Mode mode) {
    const torch::nn::Linear layer(torch::nn::LinearOptions(5, 1).bias(false));
    layer->weight.detach().zero_();
    torch::nn::Sequential net;
    add_block(net, mode, layer);
    return net;
  };
  ModeTwins twins(GetParam(), build, {.exchange_bfloat16 = true}, torch::kFloat);
  const auto input = twins.batch(1);
  ctx().backward(twins.net->forward(input).sum(), {.weight = ctx().is_main() ? 1 : 0});
  twins.alone->forward(input.to(torch::kBFloat16).to(torch::kFloat)).sum().backward();
  twins.expect_same_gradients(1e-7);
}

}  // namespace
