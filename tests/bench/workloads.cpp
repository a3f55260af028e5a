// The benchmark's trainer. For the workloads of peer_ddp.py, rank 0 prints the same line of JSON.

#include <ddplaunch/ddplaunch.h>
#include <fmt/ranges.h>
#include <torch/torch.h>

#include <string>
#include <vector>

#include "examples/flags.h"
#include "tests/bench/figures.h"
#include "tests/bench/recovery.h"
#include "tests/bench/saves.h"
#include "tests/bench/steps.h"

namespace {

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

int train(ddplaunch::Context& ctx) {
  StepOptions steps;
  std::string tokens;
  std::string directory;
  int megabytes = 100;
  bool counts = false;
  bool is_hybrid = false;
  CLI::App app("Times a training step.", "workloads.so");
  app.add_option("workload", steps.workload)
      ->required()
      ->check(CLI::IsMember({"mlp", "conv", "wide", "transformer", "gpt2", "resnet50", "recover",
                             "save", "restore", "all_reduce"}));
  app.add_option("--mode", steps.mode, "floor is forward and backward alone")
      ->check(CLI::IsMember({"default", "split", "sharded", "graph", "floor"}));
  app.add_flag("--hybrid", is_hybrid, "Shard within each node");
  app.add_option("--tensor", steps.tensor, "Tensor-parallel ranks, for wide and transformer");
  app.add_option("--model", steps.model, "The workload's model and loss, exported from Python");
  app.add_option("--times", steps.times, "As large, in layers, for wide and transformer");
  app.add_flag("--full-size", steps.full_size, "For gpt2 and resnet50. The default on GPUs");
  app.add_flag("--float32", steps.float32, "No autocast in any workload");
  app.add_option("--batch", steps.batch, "Samples in one rank's micro-batch")
      ->check(CLI::PositiveNumber);
  app.add_option("--steps", steps.count)->check(CLI::PositiveNumber);
  app.add_option("--tokens", tokens, "Train gpt2 on this file, and time the wait for its batches");
  app.add_option("--directory", directory, "For checkpoints");
  app.add_option("--megabytes", megabytes, "Of the model to restore");
  app.add_flag("--count", counts,
               "On the stand-in for CUDA: count a step's calls, and time nothing");
  app.add_option("--lr", steps.learning_rate);
  app.add_flag("--log", steps.logs, "Log the loss at each step");
  if (const auto code = parse_flags(ctx, app)) return *code;
  if (is_hybrid || steps.tensor > 1) ctx.init_mesh({.tensor = steps.tensor});
  const std::string& name = steps.workload;
  if (name == "recover") train_until_killed(ctx, directory);
  if (name == "save") return time_saves(ctx, directory);
  if (name == "restore") return weigh_restore(ctx, directory, megabytes);
  if (name == "all_reduce") return time_all_reduce(ctx);
  if (!tokens.empty()) {
    time_wait_for_data(ctx, steps, tokens);
  } else if (counts) {
    count_step(ctx, steps);
  } else {
    print_result(ctx, time_steps(ctx, steps));
  }
  return 0;
}

}  // namespace

DDPLAUNCH_MAIN(train)
