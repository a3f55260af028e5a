// The benchmark's trainer. For the workloads of peer_ddp.py, rank 0 prints the same line of JSON.

#include <ATen/DeviceAccelerator.h>
#include <ddplaunch/ddplaunch.h>
#include <fmt/ranges.h>
#include <torch/torch.h>
#include <unistd.h>

#include <string>
#include <vector>

#include "examples/flags.h"
#include "tests/bench/figures.h"
#include "tests/bench/models.h"
#include "tests/bench/saves.h"

namespace {

namespace nn = torch::nn;

// Samples that take no memory until they are read.
struct Computed : torch::data::datasets::BatchDataset<Computed, torch::Tensor> {
  explicit Computed(std::size_t count) : samples(count) {}
  torch::Tensor get_batch(c10::ArrayRef<std::size_t> rows) override {
    return torch::ones({std::ssize(rows), 64});
  }
  std::optional<std::size_t> size() const override { return samples; }

  std::size_t samples;
};

void read_two_epochs(ddplaunch::Context& ctx, std::size_t samples) {
  auto loader =
      ctx.loader(Computed(samples), {.global_batch_size = 4096, .shuffle = true, .workers = 2});
  for (int epoch = 0; epoch < 2; ++epoch) {
    for ([[maybe_unused]] const auto& batch : loader) ctx.step();
  }
}

// As peer_restart.py.
[[noreturn]] void train_until_killed(ddplaunch::Context& ctx) {
  nn::Linear model(8, 8);
  ctx.replicate(model);
  while (true) {
    ctx.backward(model(torch::ones({1, 8}, ctx.device())).sum());
    if (ctx.steps() == 0) fmt::print("{} {}\n", ctx.rank(), getpid());
    ctx.step();
  }
}

void await_device(const ddplaunch::Context& ctx) {
  if (ctx.device().is_cuda()) torch::cuda::synchronize(ctx.device().index());
}

// Prints the milliseconds for each number of bytes.
int time_all_reduce(ddplaunch::Context& ctx) {
  std::vector<std::string> fields;
  for (std::int64_t bytes = 1 << 10; bytes <= 256 << 20; bytes *= 8) {
    const auto values = torch::zeros({bytes / 4}, ctx.device());
    std::vector<double> times;
    ctx.barrier();
    while (std::ssize(times) < std::clamp<std::int64_t>((256 << 20) / bytes, 6, 300)) {
      times.push_back(milliseconds_for([&] {
        ctx.all_reduce(values);
        await_device(ctx);
      }));
    }
    fields.push_back(fmt::format(R"("{}": {})", bytes, median_after_warm_up(times)));
  }
  if (ctx.is_main()) fmt::print("{{{}}}\n", fmt::join(fields, ", "));
  return 0;
}

double peak_device_mib(torch::Device device) {
  return static_cast<double>(
             at::accelerator::getDeviceStats(device.index()).allocated_bytes[0].peak) /
         (1 << 20);
}

void print_result(ddplaunch::Context& ctx, double step_ms, const std::vector<double>& losses) {
  const auto peak =
      torch::tensor(ctx.device().is_cpu() ? peak_mib() : peak_device_mib(ctx.device()));
  ctx.all_reduce(peak, ddplaunch::Op::kMax);
  if (!ctx.is_main()) return;
  fmt::print(R"({{"step_ms": {}, "peak_mib": {}, "losses": {}}})"
             "\n",
             step_ms, peak.item<double>(), losses);
}

int train(ddplaunch::Context& ctx) {
  std::string name;
  std::string mode = "default";
  int steps = 0;
  int times = 1;
  bool logs = false;
  std::size_t samples = 0;
  std::string directory;
  int megabytes = 100;
  double learning_rate = 1e-5;
  CLI::App app("Times a training step.", "workloads.so");
  app.add_option("workload", name)
      ->required()
      ->check(CLI::IsMember({"mlp", "conv", "wide", "transformer", "loader", "restart", "save",
                             "restore", "all_reduce"}));
  app.add_option("--mode", mode, "floor is forward and backward alone")
      ->check(CLI::IsMember({"default", "split", "sharded", "floor"}));
  app.add_option("--times", times, "As large, in layers, for wide and transformer");
  app.add_option("--steps", steps)->check(CLI::PositiveNumber);
  app.add_option("--samples", samples, "For the loader");
  app.add_option("--directory", directory, "For checkpoints");
  app.add_option("--megabytes", megabytes, "Of the model to restore");
  app.add_option("--lr", learning_rate);
  app.add_flag("--log", logs, "Log the loss at each step");
  if (const auto code = parse_flags(ctx, app)) return *code;
  if (name == "restart") train_until_killed(ctx);
  if (name == "save") return time_saves(ctx, directory);
  if (name == "restore") return weigh_restore(ctx, directory, megabytes);
  if (name == "all_reduce") return time_all_reduce(ctx);
  if (name == "loader") {
    read_two_epochs(ctx, samples);
    print_result(ctx, 0, {});
    return 0;
  }
  const bool floor = mode == "floor";

  torch::manual_seed(0);
  auto [model, input_shape, usual_steps] =
      make_workload(name, times, mode == "sharded" ? &ctx : nullptr);
  if (floor) {
    model->to(ctx.device());
  } else {
    ctx.replicate(
        model, {.split = mode == "default" ? ddplaunch::Split::kNone : ddplaunch::Split::kState});
  }
  torch::manual_seed(1 + ctx.rank());
  const auto x = torch::randn(input_shape).to(ctx.device());
  const auto y = torch::randint(10, {input_shape[0]}, torch::kLong).to(ctx.device());
  ddplaunch::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(learning_rate));

  std::vector<double> step_ms;
  std::vector<double> losses;
  ctx.barrier();
  for (int step = 0; step < (steps > 0 ? steps : usual_steps); ++step) {
    torch::Tensor loss;
    step_ms.push_back(milliseconds_for([&] {
      optimizer.zero_grad();
      loss = torch::cross_entropy_loss(model->forward(x), y);
      if (floor) {
        loss.backward();
      } else {
        ctx.backward(loss);
        optimizer.step();
        if (logs) ctx.log("loss", loss);
        ctx.step();
      }
      await_device(ctx);
    }));
    losses.push_back(loss.item<double>());
  }

  print_result(ctx, median_after_warm_up(step_ms), losses);
  return 0;
}

}  // namespace

DDPLAUNCH_MAIN(train)
