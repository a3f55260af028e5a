// WarmupLR. gpt2_lora_test.py also runs it beside the scheduler of transformers.

#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/integration/on_every_rank/shared_dir.h"
#include "tests/support/error_from.h"

namespace {

using ddplaunch::Decay;
using ddplaunch::WarmupLR;
using torch::Tensor;

double rate_of_group(const torch::optim::Optimizer& optimizer, std::size_t group) {
  return optimizer.param_groups().at(group).options().get_lr();
}

void expect_fractions(const ddplaunch::WarmupOptions& options,
                      const std::vector<double>& expected) {
  torch::optim::Adam optimizer(std::vector{torch::ones({1})}, 2);
  optimizer.add_param_group({{torch::ones({1})}, std::make_unique<torch::optim::AdamOptions>(0.5)});
  WarmupLR scheduler(optimizer, options);
  for (const double fraction : expected) {
    EXPECT_NEAR(rate_of_group(optimizer, 0), 2 * fraction, 1e-15);
    EXPECT_NEAR(rate_of_group(optimizer, 1), 0.5 * fraction, 1e-15);
    scheduler.step();
  }
}

TEST(FineTuningSchedule, WarmsUpDecaysAndThenStays) {
  expect_fractions({.warmup_steps = 2, .total_steps = 5}, {0, 0.5, 1, 0.75, 0.25, 0, 0});
  expect_fractions({.warmup_steps = 2, .total_steps = 6, .decay = Decay::kLinear},
                   {0, 0.5, 1, 0.75, 0.5, 0.25, 0, 0});
  expect_fractions({.total_steps = 3, .final_fraction = 0.2}, {1, 0.8, 0.4, 0.2, 0.2});
  expect_fractions({.warmup_steps = 2, .total_steps = 2, .final_fraction = 1}, {0, 0.5, 1, 1});
}

TEST(FineTuningSchedule, BadOptionsAreRefused) {
  ddplaunch::SGD optimizer(std::vector{torch::ones({1})}, 2);
  const auto error_for = [&](const ddplaunch::WarmupOptions& options) {
    return error_from([&] { WarmupLR(optimizer, options); });
  };
  EXPECT_THAT(error_for({}), testing::HasSubstr("total_steps = 0"));
  EXPECT_THAT(error_for({.warmup_steps = 3, .total_steps = 2}),
              testing::HasSubstr("warmup_steps = 3"));
  EXPECT_THAT(error_for({.total_steps = 2, .final_fraction = 2}),
              testing::HasSubstr("from 0 to 1"));
  EXPECT_EQ(rate_of_group(optimizer, 0), 2);
}

TEST(FineTuningSchedule, ResumesWithItsPeaksAndWithAnAddedGroup) {
  const SharedDir dir;
  const torch::nn::Linear net(2, 2);
  std::vector<double> rates;
  for (int step = 0; step < 5; ++step) {
    ddplaunch::AdamW optimizer(std::vector{net->weight}, step == 0 ? 8 : 100);
    WarmupLR scheduler(optimizer, {.warmup_steps = 2, .total_steps = 6, .decay = Decay::kLinear});
    auto checkpoints = ctx().checkpoints(dir.path());
    checkpoints.track("net", net).track("scheduler", scheduler).track("optimizer", optimizer);
    checkpoints.restore();
    if (step == 2) {
      optimizer.add_param_group({{net->bias}, std::make_unique<torch::optim::AdamWOptions>(4)});
    }
    scheduler.step();
    for (const auto& group : optimizer.param_groups()) rates.push_back(group.options().get_lr());
    checkpoints.save();
    checkpoints.wait();
  }
  EXPECT_THAT(rates, testing::ElementsAre(4, 8, 6, 3, 4, 2, 2, 1));
}

TEST(FineTuningSchedule, ACapturedStepFollowsIt) {
  ModeTwins twins(Mode::kBoth, three_blocks, {}, torch::kFloat);
  const auto momentum = torch::optim::SGDOptions(0.05).momentum(0.5);
  ddplaunch::SGD own(twins.net->parameters(), momentum);
  torch::optim::SGD plain(twins.alone->parameters(), momentum);
  WarmupLR own_schedule(own, {.warmup_steps = 3, .total_steps = 9});
  WarmupLR plain_schedule(plain, {.warmup_steps = 3, .total_steps = 9});
  auto captured = ctx().capture([&](const Tensor& rows) {
    own.zero_grad();
    ctx().backward(mean_loss(twins.net->forward(rows)), {.weight = rows.size(0)});
    own.step();
  });
  for (int step = 0; step < 9; ++step) {
    const Tensor all = twins.batch(4 * ctx().world_size() + 1);
    captured(own_rows(all));
    own_schedule.step();
    plain.zero_grad();
    mean_loss(twins.alone->forward(all)).backward();
    plain.step();
    plain_schedule.step();
    ctx().step();
  }
  twins.expect_same_weights(1e-5);
}

}  // namespace
