// Scenarios for the rig. They use only elementwise operators, since the stand-in has no cuBLAS,
// and no checksum, since it computes nothing.

#include <ATen/DeviceAccelerator.h>
#include <dlfcn.h>

#include <csignal>
#include <iostream>
#include <thread>

#include "tests/integration/scenarios/scenario.h"

namespace {

struct Scaled : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) const {
    return ((x * first).to(second.device()) * second).sum();
  }

  torch::Tensor first = register_parameter("first", torch::ones(256));
  torch::Tensor second = register_parameter("second", torch::ones(256));
  torch::Tensor buffer = register_buffer("buffer", torch::ones(4));
};

void train_briefly(ddplaunch::Context& ctx, Scaled& net) {
  auto loader =
      ctx.loader(torch::ones({24, 256}), torch::ones(24), {.global_batch_size = 8, .workers = 2});
  ddplaunch::AdamW optimizer(net.parameters());
  for (auto& batch : loader) {
    optimizer.zero_grad();
    ctx.backward(net.forward(batch.data), {.weight = batch.data.size(0)});
    optimizer.step();
    ctx.step();
  }
}

torch::Device numbered(const ddplaunch::Context& ctx, int index) {
  return {ctx.device().type(), static_cast<c10::DeviceIndex>(index)};
}

// As a trainer with a global tensor does.
[[gnu::constructor]] void touch_a_device_on_load() {
  const char* name = std::getenv("SCENARIO_TOUCHES_ON_LOAD");
  if (name != nullptr) torch::empty(1, torch::Device(name));
}

// Fills one pinned tensor again for every batch.
struct Recycling : torch::data::datasets::BatchDataset<Recycling, torch::Tensor> {
  torch::Tensor get_batch(c10::ArrayRef<std::size_t> samples) override {
    if (!buffer.defined()) buffer = torch::empty({1, 256}, at::TensorOptions().pinned_memory(true));
    return buffer.fill_(static_cast<float>(samples[0]));
  }
  std::optional<std::size_t> size() const override { return 40; }

  torch::Tensor buffer;
};

}  // namespace

SCENARIO(train_on_device) {
  ctx.seed(0);
  Scaled net;
  ctx.replicate(net, {.check_drift = false});
  train_briefly(ctx, net);
  std::thread([&] {
    ctx.barrier();
    ctx.all_reduce(ctx.scatter(torch::ones(12)));
    train_briefly(ctx, net);
  }).join();
  std::cout << c10::str("rank ", ctx.rank(), " trained on ", net.first.device(), "\n");
  return 0;
}

SCENARIO(train_sharded) {
  Scaled net;
  ddplaunch::Sharded lower(ctx, std::make_shared<Scaled>());
  ddplaunch::Sharded upper(ctx, std::make_shared<Scaled>());
  net.register_module("lower", lower);
  net.register_module("upper", upper);
  ctx.replicate(net, {.check_drift = false, .split = ddplaunch::Split::kState});
  ddplaunch::AdamW optimizer(net.parameters());
  auto checkpoints = ctx.checkpoints(ctx.args().at(1), {.every_steps = 2});
  checkpoints.track("net", net).track("optimizer", optimizer);
  while (ctx.steps() < 3) {
    optimizer.zero_grad();
    ctx.backward(net.forward(upper(lower(torch::ones(256, ctx.device())))));
    optimizer.step();
    ctx.step();
  }
  ddplaunch::export_weights(net, ctx.args().at(1) + "/net.safetensors");
  return checkpoints.restore() ? 0 : 1;
}

SCENARIO(save_and_restore) {
  Scaled net;
  ctx.replicate(net, {.check_drift = false});
  auto own = torch::arange(6.).add(ctx.rank()).to(ctx.device());
  const auto expected = own.cpu();
  auto checkpoints = ctx.checkpoints(ctx.args().at(1), {.every_steps = 2});
  checkpoints.track("net", net).track_per_rank("own", own);
  train_briefly(ctx, net);
  checkpoints.save();
  own.copy_(torch::zeros(6));
  return checkpoints.restore() && own.cpu().equal(expected) ? 0 : 1;
}

// The first attempt trains until the second has a standby, and then its last rank dies.
SCENARIO(restart_on_a_standby) {
  Scaled net;
  ctx.replicate(net, {.check_drift = false});
  auto own = torch::zeros(6).to(ctx.device());
  const auto expected = torch::arange(6.).add(ctx.rank());
  auto checkpoints = ctx.checkpoints(ctx.args().at(1), {.every_steps = 1000});
  checkpoints.track("net", net).track_per_rank("own", own);
  if (checkpoints.restore()) return own.cpu().equal(expected) ? 0 : 1;
  own.copy_(expected);
  train_briefly(ctx, net);
  ctx.barrier();
  if (is_last(ctx)) {
    // NOLINTNEXTLINE(bugprone-command-processor): the command has no text from outside.
    std::ignore = std::system(
        R"sh(until [ $(pgrep -c -x ddp-standby -P $(ps -o ppid= -p $PPID)) = 2 ]; do sleep 0.1; done)sh");
    std::raise(SIGKILL);
  }
  ctx.barrier();
  return 1;
}

// The second parameter goes on the device after the rank's own.
SCENARIO(train_spread_out) {
  Scaled net;
  net.first.set_data(net.first.to(ctx.device()));
  net.second.set_data(net.second.to(numbered(ctx, ctx.device().index() + 1)));
  ctx.replicate(net, {.move = false, .check_drift = false});
  train_briefly(ctx, net);
  return 0;
}

SCENARIO(last_rank_strays) {
  const std::string& how = ctx.args().at(1);
  const torch::Device first = numbered(ctx, 0);
  Scaled net;
  if (how == "model") net.to(first);
  if (how == "kept") net.to(is_last(ctx) ? first : ctx.device());
  ctx.replicate(net, {.move = how != "kept", .check_drift = false});
  train_briefly(ctx, net);
  if (!is_last(ctx)) return 0;
  if (how == "thread") std::thread([&] { torch::empty(1 << 18, first.type()); }).join();
  if (how == "context" || how == "exit") c10::DeviceGuard{first};
  if (how == "exit") std::exit(0);
  return 0;
}

SCENARIO(last_rank_fails_in_training) {
  Scaled net;
  ctx.replicate(net, {.check_drift = false});
  train_briefly(ctx, net);
  if (is_last(ctx) && ctx.args().at(1) == "throw") throw std::runtime_error("the disk is full");
  while (true) train_briefly(ctx, net);
}

// Keeps a copy of each batch without ever waiting for the device, and looks at them at the end.
SCENARIO(print_wrong_uploads) {
  auto loader =
      ctx.loader(Recycling(), {.global_batch_size = 1, .workers = std::stoi(ctx.args().at(1))});
  const auto kept = torch::empty({2, loader.size(), 256}, ctx.device());
  std::int64_t step = 0;
  for (const auto& batch : loader) {
    kept[0][step].copy_(batch[0]);
    kept[1][step].copy_(ctx.scatter(torch::full({256}, static_cast<float>(step))));
    ++step;
  }
  const auto wrong = kept.cpu().ne(torch::arange(step).unsqueeze(1)).any(2).sum().item<int>();
  const auto overlapped =
      reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "fake_cuda_overlapped_uploads"));
  const auto stats = at::accelerator::getDeviceStats(ctx.device().index());
  std::cout << wrong << " wrong, " << overlapped() << " overlapped, at most "
            << stats.active[0].peak << " blocks\n";
  return 0;
}

// As the ranks that get no sample of a short batch do. LibTorch may choose cuDNN for it.
SCENARIO(attend_to_no_samples) {
  at::globalContext().setSDPUseFlash(ctx.args().at(1) != "cudnn");
  at::globalContext().setSDPUseMemEfficient(ctx.args().at(1) != "cudnn");
  const auto on_device = torch::device(ctx.device()).dtype(torch::kBFloat16);
  const auto input = torch::empty({0, 4, 128, 64}, on_device).requires_grad_();
  const auto attend = [&] {
    return torch::scaled_dot_product_attention(input, input, input, {}, 0, /*is_causal=*/true);
  };
  attend().sum().backward();
  const c10::InferenceMode inference;
  std::cout << "output " << attend().sizes() << ", gradient " << input.grad().sizes() << '\n';
  return 0;
}

SCENARIO(turn_determinism_on) {
  const bool was_on = at::globalContext().deterministicAlgorithms();
  if (ctx.args().at(1) == "yes") at::globalContext().setDeterministicAlgorithms(true, false);
  Scaled net;
  ctx.replicate(net, {.check_drift = false});
  train_briefly(ctx, net);
  std::cout << c10::str("determinism was ", was_on ? "on" : "off", " at the start\n");
  return 0;
}
