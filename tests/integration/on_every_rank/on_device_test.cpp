// The forms of a step that keep their numbers on the device, and static graphs.

#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/integration/on_every_rank/shared_dir.h"
#include "tests/support/error_from.h"

namespace {

using torch::Tensor;

class OnDevice : public testing::TestWithParam<Mode> {
 protected:
  static Tensor count_of(const Tensor& rows) {
    return torch::full({}, rows.size(0), ctx().device());
  }
  // Unlike a mean, it has a finite gradient for no rows.
  static Tensor safe_loss(const Tensor& output) {
    return (output - 0.5).square().sum() / std::max<std::int64_t>(1, output.numel());
  }

  static void expect_to_clip(ModeTwins& twins, torch::optim::Optimizer& own,
                             torch::optim::Optimizer& plain) {
    for (const double max : {0.01, 1e3, 0.1}) {
      twins.zero_grad();
      twins.backward(max > 1 ? 2 : 7);
      const Tensor norm = ctx().clip_and_step(own, max);
      EXPECT_EQ(norm.device(), ctx().device());
      EXPECT_NEAR(norm.item<double>(),
                  torch::nn::utils::clip_grad_norm_(twins.alone->parameters(), max), 1e-5);
      plain.step();
      twins.expect_same_weights(1e-6);
    }
  }

  // A step of seven rows, whose gradients overflow on the last rank if `overflows`.
  static Tensor scaled_step(ModeTwins& twins, ddplaunch::LossScaler& scaler,
                            torch::optim::Optimizer& own, const Tensor& all, bool overflows) {
    own.zero_grad();
    const bool is_last = ctx().rank() == ctx().world_size() - 1;
    for (const int half : {0, 1}) {
      const Tensor rows = own_rows(all.chunk(2)[half]);
      scaler.backward(safe_loss(twins.net->forward(rows)) * (overflows && is_last ? INFINITY : 1),
                      {.weight = count_of(rows), .sync = half == 1});
    }
    return scaler.clip_and_step(own, 0.5);
  }
};
INSTANTIATE_TEST_SUITE_P(, OnDevice, every_mode(), name_of_mode);

TEST_P(OnDevice, EveryKindOfOptimizerClips) {
  ModeTwins twins(GetParam());
  const auto options = torch::optim::AdamWOptions(0.01).eps(1e-3);
  ddplaunch::AdamW adam(twins.net->parameters(), options);
  torch::optim::AdamW plain_adam(twins.alone->parameters(), options);
  expect_to_clip(twins, adam, plain_adam);
  ddplaunch::SGD sgd(twins.net->parameters(), 0.5);
  torch::optim::SGD plain(twins.alone->parameters(), 0.5);
  expect_to_clip(twins, sgd, plain);
  ddplaunch::ElementwiseOptimizer own(twins.net->parameters(), 0.5, 0, [](const auto& update) {
    update.parameter.sub_(update.gradient, update.lr);
  });
  expect_to_clip(twins, own, plain);

  twins.zero_grad();
  twins.backward(5);
  EXPECT_TRUE(same_bits_on_all_ranks(ctx().clip_grad_norm_on_device(twins.net->parameters(), 0.1)));
  torch::nn::utils::clip_grad_norm_(twins.alone->parameters(), 0.1);
  twins.expect_same_gradients(1e-7);
  EXPECT_THAT(error_from([&] { ctx().clip_and_step(sgd, 0); }), testing::HasSubstr("above 0"));
}

TEST_P(OnDevice, AWeightMayBeATensorOnSomeRanksAndInSomeCalls) {
  ModeTwins twins(GetParam());
  // The second reduction adds to the first.
  for (const std::int64_t rows : {9, 3}) {
    const Tensor all = twins.batch(rows);
    for (const int part : {0, 1, 2}) {
      const Tensor own = own_rows(all.chunk(3)[part]);
      const Tensor output = twins.net->forward(own);
      if (part == 1 && rows == 3) output.register_hook([](const Tensor& same) { return same; });
      ddplaunch::BackwardOptions options{.weight = count_of(own), .sync = part == 2};
      if (ctx().rank() == part + 1) options.weight = own.size(0);
      ctx().backward(safe_loss(output), options);
    }
    mean_loss(twins.alone->forward(all)).backward();
  }
  twins.expect_same_gradients();

  twins.zero_grad();
  const Tensor all = twins.batch(4);
  const Tensor own = own_rows(all).clone().requires_grad_();
  const Tensor other = own.detach() + 1;
  ctx().backward(safe_loss(twins.net->forward(other)), {.weight = count_of(own), .sync = false});
  ctx().backward(safe_loss(twins.net->forward(own)), {.weight = count_of(own), .extra_term = true});
  all.requires_grad_();
  (mean_loss(twins.alone->forward(all.detach() + 1)) + mean_loss(twins.alone->forward(all)))
      .backward();
  EXPECT_TRUE(near(std::exchange(own.mutable_grad(), {}), own_rows(all.grad()), 1e-10));
  twins.expect_same_gradients();
}

TEST_P(OnDevice, ATensorWeightRefusesArithmetic) {
  ddplaunch::BackwardOptions options{.weight = torch::full({}, 3, ctx().device())};
  EXPECT_THAT(error_from([&] { options.weight += 1; }), testing::HasSubstr("no arithmetic"));
  EXPECT_THAT(error_from([&] { options.weight++; }), testing::HasSubstr("no arithmetic"));
}

TEST_P(OnDevice, ASkippedStepIsNotCountedAlsoAfterAResume) {
  const SharedDir dir;
  ModeTwins twins(GetParam());
  const auto options = torch::optim::AdamWOptions(0.01).eps(1e-3);
  ddplaunch::AdamW own(twins.net->parameters(), options);
  torch::optim::AdamW plain(twins.alone->parameters(), options);
  auto scaler = ctx().loss_scaler({.initial_scale = 8, .growth_steps = 2});
  auto checkpoints = ctx().checkpoints(dir.path());
  checkpoints.track("net", twins.net).track("optimizer", own).track("scaler", scaler);
  int step = 0;
  for (const auto& [overflows, scale] :
       {std::pair(true, 4), {false, 4}, {true, 2}, {false, 2}, {false, 4}, {false, 4}}) {
    const Tensor all = twins.batch(12);
    if (++step == 5) {
      checkpoints.save();
      scaled_step(twins, scaler, own, all, /*overflows=*/true);
      checkpoints.restore();
    }
    EXPECT_EQ(scaled_step(twins, scaler, own, all, overflows).isfinite().item<bool>(), !overflows);
    EXPECT_EQ(scaler.scale(), scale);
    plain.zero_grad();
    mean_loss(twins.alone->forward(all)).backward();
    torch::nn::utils::clip_grad_norm_(twins.alone->parameters(), 0.5);
    if (!overflows) plain.step();
    twins.expect_same_weights(1e-6);
  }
  EXPECT_THAT(error_from([&] {
                for (int tries = 0; tries < 30; ++tries) {
                  scaled_step(twins, scaler, own, twins.batch(12), /*overflows=*/true);
                  ctx().barrier();  // So that all ranks see the scale in the same step.
                }
              }),
              testing::HasSubstr("no step would ever be taken"));
}

TEST_P(OnDevice, SgdsFirstStepMayBeSkippedAndHooksSeeNoScale) {
  ModeTwins twins(GetParam());
  const auto options = torch::optim::SGDOptions(0.1).momentum(0.9).dampening(0.5);
  ddplaunch::SGD own(twins.net->parameters(), options);
  torch::optim::SGD plain(twins.alone->parameters(), options);
  auto scaler = ctx().loss_scaler();
  scaled_step(twins, scaler, own, twins.batch(12), /*overflows=*/true);
  for (int step = 0; step < 2; ++step) {
    twins.zero_grad();
    const Tensor all = twins.batch(12);
    const Tensor loss = mean_loss(twins.net->forward(own_rows(all)));
    loss.register_hook([](const Tensor& seen) { EXPECT_EQ(seen.item<double>(), 1); });
    scaler.backward(loss, {.weight = own_rows(all).size(0)});
    scaler.clip_and_step(own);
    mean_loss(twins.alone->forward(all)).backward();
    plain.step();
    twins.expect_same_weights(1e-7);
  }
}

TEST_P(OnDevice, AStaticGraphFollowsUnevenSlicesAccumulationAndAFreeze) {
  ModeTwins twins(GetParam(), three_blocks, {.bucket_bytes = 200, .static_graph = true});
  for (const bool is_trainable : {true, false, true}) {
    twins.net->parameters()[0].requires_grad_(is_trainable);
    twins.alone->parameters()[0].requires_grad_(is_trainable);
    twins.expect_to_follow();
    twins.zero_grad();
    const Tensor all = twins.batch(5);
    twins.replicated_backward(all.slice(0, 0, 4), /*sync=*/false);
    twins.replicated_backward(all.slice(0, 4));
    mean_loss(twins.alone->forward(all)).backward();
    twins.expect_same_gradients();
  }
  Mlp other;
  EXPECT_THAT(
      error_from([&] { ctx().replicate(other, {.find_unused = true, .static_graph = true}); }),
      testing::HasSubstr("Leave one out"));
}

TEST_P(OnDevice, MatricesThatAreGatheredIn16BitsGiveTheSameBitsAndStayFloat) {
  const SharedDir dir;
  const auto train = [&](bool gathers_16_bit) {
    ctx().seed(5);
    torch::nn::Sequential net = three_blocks(GetParam());
    ctx().replicate(net, {.split = split_for(GetParam()), .gather_16_bit = gathers_16_bit});
    ddplaunch::AdamW optimizer(net->parameters(), 0.01);
    for (const auto dtype : {torch::kBFloat16, torch::kFloat, torch::kHalf, torch::kBFloat16}) {
      optimizer.zero_grad();
      const auto casts = ctx().autocast(dtype);
      const Tensor rows = own_rows(five_wide(7));
      const auto forward = [&](const Tensor& x) { return net->forward(x); };
      const Tensor output =
          dtype == torch::kHalf ? ddplaunch::recompute(forward, rows) : forward(rows);
      ctx().backward(mean_loss(output.to(torch::kFloat)), {.weight = rows.size(0)});
      optimizer.step();
    }
    return net;
  };
  const torch::nn::Sequential usual = train(false);
  torch::nn::Sequential gathered = train(true);
  auto checkpoints = ctx().checkpoints(dir.path());
  checkpoints.track("net", gathered).save();
  checkpoints.wait();
  torch::nn::Sequential plain = three_blocks(Mode::kWhole);
  ctx().checkpoints(dir.path(), {.read_only = true}).track("net", plain).restore();
  const auto expected = join_each(usual->parameters(), plain->parameters());
  for (std::size_t index = 0; index < expected.size(); ++index) {
    EXPECT_TRUE(near(plain->parameters()[index], expected[index].whole, 0)) << index;
  }
}

}  // namespace
