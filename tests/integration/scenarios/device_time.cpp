// Scenarios for the rig, about what a step asks of its device and how long the device takes.

#include <dlfcn.h>

#include <csignal>
#include <fstream>
#include <iostream>

#include "tests/integration/scenarios/scenario.h"
#include "tests/support/device_counts.h"

namespace {

struct Scale : torch::nn::Module {
  // NOLINTNEXTLINE(*-const): Sequential takes no const forward.
  torch::Tensor forward(const torch::Tensor& x) { return x * weight; }

  torch::Tensor weight = register_parameter("weight", torch::ones(256));
};

// Wishes: split, sharded, accumulate, log, static and capture; and clip, which waits, or
// clip_on_device or scale, which do not.
class Training {
 public:
  explicit Training(ddplaunch::Context& ctx) : ctx_(ctx) {
    const auto block = std::make_shared<Scale>();
    wishes("sharded") ? net_->push_back(ddplaunch::Sharded(ctx, block)) : net_->push_back(block);
    ctx.replicate(net_,
                  {.check_drift = wishes("check_drift"),
                   .split = wishes("split") ? ddplaunch::Split::kState : ddplaunch::Split::kNone,
                   .static_graph = wishes("static")});
    optimizer_ = std::make_unique<ddplaunch::AdamW>(net_->parameters());
  }

  bool wishes(const char* word) const { return std::ranges::count(ctx_.args(), word) > 0; }

  void step(const torch::Tensor& input) {
    wishes("capture") ? captured_(input) : work(input);
    ctx_.step();
  }

 private:
  torch::Tensor work(const torch::Tensor& input) {
    optimizer_->zero_grad();
    const bool scales = wishes("scale");
    const auto backward = [&](bool sync) {
      auto loss = net_->forward(input).sum();
      scales ? scaler_.backward(loss, {.weight = input.sum(), .sync = sync})
             : ctx_.backward(loss, {.sync = sync});
      return loss;
    };
    if (wishes("accumulate")) backward(/*sync=*/false);
    auto loss = backward(/*sync=*/true);
    if (wishes("clip")) ctx_.clip_grad_norm(net_->parameters(), 1);
    if (scales) {
      ctx_.log("norm", scaler_.clip_and_step(*optimizer_, 1), input.sum());
    } else {
      wishes("clip_on_device") ? ctx_.clip_and_step(*optimizer_, 1) : optimizer_->step();
    }
    if (wishes("log")) ctx_.log("loss", loss);
    return loss;
  }

  using Work = std::function<torch::Tensor(const torch::Tensor&)>;

  ddplaunch::Context& ctx_;
  torch::nn::Sequential net_;
  std::unique_ptr<ddplaunch::AdamW> optimizer_;
  ddplaunch::LossScaler scaler_ = ctx_.loss_scaler();
  ddplaunch::CapturedStep<Work> captured_ =
      ctx_.capture(Work(std::bind_front(&Training::work, this)));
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
  while (ctx.steps() < 9) training.step(input);
  print_counts(c10::str("rank ", ctx.rank()), [&] { training.step(input); });
  print_counts("the next steps", [&] {
    while (ctx.steps() < 20) training.step(input);
  });
  return 0;
}

// The first argument is a folder.
SCENARIO(print_counts_of_a_save) {
  std::vector<torch::Tensor> saved;
  auto checkpoints = ctx.checkpoints(ctx.args().at(1));
  for (const char* name : {"a", "b", "c", "d", "e", "f"}) {
    saved.reserve(6);
    checkpoints.track(name, saved.emplace_back(torch::arange(999.0).to(ctx.device())));
  }
  print_counts("a save", [&] { checkpoints.save(); });
  for (const torch::Tensor& tensor : saved) tensor.copy_(torch::zeros(999));
  checkpoints.restore();
  return torch::cat({saved[0].cpu(), saved[5].cpu()}).equal(torch::arange(999.0).repeat(2)) ? 0 : 1;
}

// The last rank's host does not arrive for a backward until the others have left it.
SCENARIO(a_static_backward_waits_for_no_host) {
  Training training(ctx);
  const auto input = torch::ones(256, ctx.device());
  while (ctx.steps() < 5) training.step(input);  // Past the first check for drift.
  const std::filesystem::path fifo = ctx.args().at(1);
  if (ctx.rank() == 1) std::ifstream(fifo).get();
  training.step(input);
  if (ctx.rank() == 0) std::ofstream(fifo) << "done";
  return 0;
}

// The first argument says how the last rank departs from its static graph.
SCENARIO(depart_from_a_static_graph) {
  torch::nn::Linear net(4, 4);
  ctx.replicate(net, {.static_graph = true});
  const auto input = torch::ones({1, 4}, ctx.device());
  for (int step = 0; step < 200; ++step) {
    const bool departs = step > 2 && ctx.rank() == ctx.world_size() - 1;
    const auto output =
        departs && ctx.args().at(1) == "unused" ? input.mm(net->weight) : net(input);
    if (departs) output.register_hook([](const torch::Tensor& /*gradient*/) {});
    ctx.backward(output.sum());
  }
  return 0;
}

// The first argument is a folder. One rank asks for a save in step 5, and for a stop in step 15.
SCENARIO(ask_to_save_and_to_stop) {
  Training training(ctx);
  auto checkpoints = ctx.checkpoints(ctx.args().at(1));
  while (true) {
    if (ctx.rank() == 1 && ctx.steps() % 10 == 4) std::raise(ctx.steps() == 4 ? SIGUSR1 : SIGTERM);
    training.step(torch::ones(256, ctx.device()));
  }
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
