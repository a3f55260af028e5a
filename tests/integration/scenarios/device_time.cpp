// Scenarios for the rig, about what a step asks of its device and how long the device takes.

#include <dlfcn.h>

#include <iostream>

#include "tests/integration/scenarios/scenario.h"
#include "tests/support/device_counts.h"

namespace {

struct Scale : torch::nn::Module {
  // NOLINTNEXTLINE(*-const): Sequential takes no const forward.
  torch::Tensor forward(const torch::Tensor& x) { return x * weight; }

  torch::Tensor weight = register_parameter("weight", torch::ones(256));
};

// Wishes: split, sharded, accumulate, clip and log.
class Training {
 public:
  explicit Training(ddplaunch::Context& ctx) : ctx_(ctx) {
    const auto block = std::make_shared<Scale>();
    wishes("sharded") ? net_->push_back(ddplaunch::Sharded(ctx, block)) : net_->push_back(block);
    ctx.replicate(net_,
                  {.check_drift = false,
                   .split = wishes("split") ? ddplaunch::Split::kState : ddplaunch::Split::kNone});
    optimizer_ = std::make_unique<ddplaunch::AdamW>(net_->parameters());
  }

  bool wishes(const char* word) const { return std::ranges::count(ctx_.args(), word) > 0; }

  void step(const torch::Tensor& input) {
    optimizer_->zero_grad();
    if (wishes("accumulate")) ctx_.backward(net_->forward(input).sum(), {.sync = false});
    const auto loss = net_->forward(input).sum();
    ctx_.backward(loss);
    if (wishes("clip")) ctx_.clip_grad_norm(net_->parameters(), 1);
    optimizer_->step();
    if (wishes("log")) ctx_.log("loss", loss);
    ctx_.step();
  }

 private:
  ddplaunch::Context& ctx_;
  torch::nn::Sequential net_;
  std::unique_ptr<ddplaunch::AdamW> optimizer_;
};

void print_counts(const std::string& what, const std::function<void()>& work) {
  const DeviceCounts before = device_counts();
  work();
  const DeviceCounts added = device_counts() - before;
  std::cout << c10::str(what, ": ", added.host_waits, " waits, ", added.pageable_copies,
                        " pageable, ", added.collective_bytes, " bytes, ", added.launches,
                        " launches\n");
}

}  // namespace

SCENARIO(print_counts_of_single_calls) {
  const auto values = torch::ones(256, ctx.device());
  const auto pinned = torch::empty(256, at::TensorOptions().pinned_memory(true));
  print_counts("add", [&] { values.add_(values); });
  print_counts("view", [&] { values.view({16, 16}); });
  print_counts("item", [&] { values[0].item<float>(); });
  print_counts("download", [&] { values.cpu(); });
  print_counts("upload", [&] { values.copy_(torch::ones(256)); });
  print_counts("pinned upload", [&] { values.copy_(pinned, /*non_blocking=*/true); });
  print_counts("all_reduce", [&] { ctx.all_reduce(values); });
  print_counts("broadcast", [&] { ctx.broadcast(values, 0); });
  return 0;
}

SCENARIO(print_counts_of_a_step) {
  Training training(ctx);
  const auto input = torch::ones(256, ctx.device());
  while (ctx.steps() < 3) training.step(input);
  print_counts(c10::str("rank ", ctx.rank()), [&] { training.step(input); });
  return 0;
}

// The first argument is the number of steps. With `save`, the second is a folder.
SCENARIO(train_on_a_slow_gpu) {
  Training training(ctx);
  const std::int64_t samples = std::stol(ctx.args().at(1)) * ctx.world_size();
  std::optional<ddplaunch::Checkpoints> checkpoints;
  if (training.wishes("save")) checkpoints = ctx.checkpoints(ctx.args().at(2), {.every_steps = 2});
  auto saved = torch::ones(4, ctx.device());
  if (checkpoints) checkpoints->track("values", saved);
  if (training.wishes("no_loader")) {
    while (ctx.steps() * ctx.world_size() < samples) training.step(saved[0]);
    return 0;
  }
  for (const auto& batch : ctx.loader(torch::ones({samples, 256}), torch::ones(samples),
                                      {.global_batch_size = ctx.world_size()})) {
    training.step(batch.data);
  }
  return 0;
}

// The first argument is the rank whose GPU hangs after step 5.
SCENARIO(one_gpu_hangs) {
  Training training(ctx);
  const auto hang = reinterpret_cast<void (*)(bool)>(dlsym(RTLD_DEFAULT, "fake_cuda_hang"));
  while (true) {
    if (ctx.steps() == 5) hang(/*is_this_gpu=*/ctx.rank() == std::stoi(ctx.args().at(1)));
    training.step(ctx.scatter(torch::ones({ctx.world_size(), 256})));
  }
}
