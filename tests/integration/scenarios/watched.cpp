// Runs for watching_test.py to look at.

#include <fstream>
#include <iostream>
#include <thread>

#include "tests/integration/scenarios/scenario.h"

namespace {

void stay_busy(int milliseconds) {
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
}

struct SlowOnRankZero : torch::data::datasets::BatchDataset<SlowOnRankZero, torch::Tensor> {
  explicit SlowOnRankZero(int its_rank) : rank(its_rank) {}
  torch::Tensor get_batch(c10::ArrayRef<std::size_t> samples) override {
    if (rank == 0) stay_busy(300);
    return torch::ones({std::ssize(samples), 2});
  }
  std::optional<std::size_t> size() const override { return 4; }

  int rank;
};

// Does as the lines of a pipe say, until "go".
void take_orders(const std::string& pipe) {
  std::ifstream orders(pipe);
  for (std::string order; std::getline(orders, order) && order != "go";) {
    if (order == "fail") throw std::runtime_error("told to fail");
    std::cout << order << std::endl;  // NOLINT(performance-avoid-endl)
  }
}

}  // namespace

// Three epochs of four steps. After the sixth, the last rank takes orders, if a pipe is given.
SCENARIO(watched) {
  auto loader = ctx.loader(torch::ones({40, 2}), torch::ones({40, 1}), {.global_batch_size = 10});
  torch::nn::Linear net(2, 1);
  ctx.replicate(net);
  for ([[maybe_unused]] const auto epoch : loader.epochs(3)) {
    for (auto& batch : loader) {
      ctx.backward(net(batch.data).mean());
      ctx.log("loss", 0.5);
      ctx.step();
      if (ctx.steps() == 6 && is_last(ctx) && ctx.args().size() > 1) take_orders(ctx.args()[1]);
    }
  }
  return 0;
}

// It saves at step 4 and, in its first attempt, fails after step 6.
SCENARIO(log_across_a_restart) {
  const char* attempt = std::getenv("TORCHELASTIC_RESTART_COUNT");
  const int number = attempt != nullptr ? std::stoi(attempt) : 0;
  auto checkpoints = ctx.checkpoints(ctx.args().at(1), {.every_steps = 4});
  checkpoints.restore();
  while (true) {
    ctx.log("attempt", number);
    ctx.log("rank", ctx.rank());
    for (const char* name : {"val/größe \"{}\" $(x)", "two\nlines", "\xff"}) ctx.log(name, NAN);
    ctx.log("far", -HUGE_VAL);
    ctx.step();
    if (ctx.steps() == 6 && number == 0) return 1;
  }
}

SCENARIO(spend_time) {
  stay_busy(200);
  auto loader = ctx.loader(SlowOnRankZero(ctx.rank()), {.global_batch_size = 2});
  auto checkpoints = ctx.checkpoints(ctx.args().at(1), {.every_steps = 2});
  checkpoints.track(
      "slow",
      [] {
        stay_busy(300);
        return "";
      },
      [](const std::string& /*unused*/) {});
  for ([[maybe_unused]] const auto& batch : loader) {
    ctx.barrier();
    stay_busy(200);
    ctx.step();
  }
  return 0;
}

// As a GAN does. The last rank's slice is empty.
SCENARIO(log_two_losses) {
  torch::nn::Linear net(2, 1);
  ctx.replicate(net);
  const auto input = torch::ones({is_last(ctx) ? 0 : 1, 2});
  const auto first = net(input).mul(0).add(1).mean();
  ctx.backward(first, {.weight = input.size(0)});
  const auto second = net(input).mul(0).add(2).mean();
  ctx.backward(second, {.weight = input.size(0)});
  ctx.log("first", first);
  ctx.log("second", second);
  return 0;
}
