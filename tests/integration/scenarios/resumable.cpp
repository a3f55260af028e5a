// A small but complete training run, which is told how to behave by arguments such as every=5.

#include <unistd.h>

#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <csignal>
#include <iostream>

#include "tests/integration/scenarios/scenario.h"
#include "tests/integration/scenarios/wishes.h"

namespace {

std::unique_ptr<torch::optim::Optimizer> make_optimizer(const std::string& kind,
                                                        const std::vector<torch::Tensor>& weights) {
  if (kind == "stock") return std::make_unique<torch::optim::AdamW>(weights, 0.01);
  if (kind != "sgd") return std::make_unique<ddplaunch::AdamW>(weights, 0.01);
  return std::make_unique<ddplaunch::SGD>(weights, torch::optim::SGDOptions(0.01).momentum(0.9));
}

ddplaunch::ReplicaOptions replica_options(const Wishes& wishes) {
  return {.buffers = wishes.has("local") ? ddplaunch::Buffers::kLocal : ddplaunch::Buffers::kRank0,
          .split = wishes.has("split") ? ddplaunch::Split::kState : ddplaunch::Split::kNone,
          .static_graph = wishes.has("static")};
}

// What the last rank does after a step, if that is the step that it was given.
void misbehave(ddplaunch::Context& ctx, const Wishes& wishes, ddplaunch::Checkpoints& checkpoints) {
  if (ctx.steps() == wishes.number("die") && is_first_attempt()) {
    checkpoints.wait();
    if (is_last(ctx)) std::raise(SIGKILL);
  }
  if (!is_last(ctx)) return;
  if (ctx.steps() == wishes.number("throw")) throw std::runtime_error("a bug of the trainer's");
  if (ctx.steps() == wishes.number("stick")) {
    std::cout << "stuck\n";
    while (true) pause();
  }
}

void signal_in_backward(ddplaunch::Context& ctx, const Wishes& wishes,
                        const torch::Tensor& parameter) {
  if (!is_last(ctx) || ctx.steps() + 1 != wishes.number("signal_in")) return;
  // A hook on a tensor would change how this step rounds.
  torch::autograd::impl::grad_accumulator(parameter)->add_post_hook(
      std::make_unique<torch::autograd::utils::LambdaPostHook>(
          [number = wishes.number("signal")](const auto& outputs, const auto&) mutable {
            std::raise(std::exchange(number, 0));
            return outputs;
          }));
}

void list_samples(ddplaunch::Context& ctx, const torch::Tensor& own) {
  const auto samples = torch::cat(ctx.all_gather(own.cpu()));
  const c10::IntArrayRef listed(samples.const_data_ptr<std::int64_t>(), samples.numel());
  if (ctx.is_main()) std::cout << "samples " << listed << '\n';
}

void track_what_fails_at(int step, ddplaunch::Context& ctx, ddplaunch::Checkpoints& checkpoints) {
  const auto save = [step, &ctx] {
    if (is_last(ctx) && ctx.steps() == step) throw std::logic_error("not now");
    return std::string("state");
  };
  checkpoints.track("callback", save, [](const auto& /*state*/) {});
}

// The wishes that count from the start of each attempt.
struct Attempt {
  std::int64_t first_step;
  std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();

  void after_step(ddplaunch::Context& ctx, const Wishes& wishes) const {
    if (ctx.steps() == first_step + wishes.number("tell")) {
      std::cout << c10::str("past step ", ctx.steps(), " \n");
    }
    const std::chrono::milliseconds life(wishes.number("die_after_ms"));
    if (life.count() > 0 && std::chrono::steady_clock::now() > start + life) std::raise(SIGKILL);
  }
};

}  // namespace

// An epoch has 7 steps, and the last has 2 samples.
SCENARIO(resumable) {
  const Wishes wishes(ctx.args());
  if (wishes.has("own_handler")) {
    std::signal(SIGTERM,
                [](int /*signal*/) { std::ignore = write(STDOUT_FILENO, "handled\n", 8); });
  }
  ctx.seed(wishes.number("seed", 0));
  auto loader =
      ctx.loader(torch::randn({74, 6}, ctx.shared_generator()), torch::arange(74),
                 {.global_batch_size = wishes.number("batch", 12), .shuffle = true, .workers = 2});
  namespace nn = torch::nn;
  nn::Sequential net;
  const auto add_layer = [&](const nn::Linear& layer) {
    wishes.has("sharded") ? net->push_back(ddplaunch::Sharded(ctx, layer)) : net->push_back(layer);
  };
  add_layer(nn::Linear(6, 16));
  net->push_back(nn::Unflatten(nn::UnflattenOptions(1, {4, 4})));
  net->push_back(nn::BatchNorm1d(4));
  net->push_back(nn::Flatten());
  net->push_back(nn::Dropout(0.3));
  add_layer(nn::Linear(16, wishes.number("classes", 3)));
  if (wishes.has("frozen")) net[0]->parameters()[0].requires_grad_(false);
  ctx.replicate(net, replica_options(wishes));
  const auto optimizer = make_optimizer(wishes.text("optimizer"), net->parameters());
  double own_loss = 0;
  int epochs_ended = 0;

  auto checkpoints =
      ctx.checkpoints(wishes.text("dir") + (wishes.has("apart") ? std::to_string(ctx.rank()) : ""),
                      {.every_steps = wishes.number("every", 0),
                       .interval = std::chrono::milliseconds(wishes.number("interval", 0)),
                       .keep = wishes.number("keep", 3),
                       .read_only = wishes.has("read_only"),
                       .trained_only = wishes.has("frozen")});
  checkpoints.track("model", net).track("optimizer", *optimizer).track("loader", loader);
  checkpoints.track("epochs_ended", epochs_ended).track_per_rank("own_loss", own_loss);
  if (wishes.has("unsavable")) track_what_fails_at(wishes.number("unsavable"), ctx, checkpoints);
  if (!wishes.has("no_restore")) checkpoints.restore();
  const Attempt attempt{ctx.steps()};
  const int accumulated = wishes.number("accumulate", 1);
  std::cout << c10::str("rank ", ctx.rank(), " is process ", getpid(), "\n");
  if (wishes.has("read_only")) {
    net->eval();
    const auto output = net->forward(loader.begin()->data);
    std::cout << c10::str("rank ", ctx.rank(), " tested on ", output.device(), "\n");
    return 0;
  }

  for ([[maybe_unused]] const auto epoch : loader.epochs(wishes.number("epochs", 3))) {
    for (auto& batch : loader) {
      if (ctx.steps() % accumulated == 0) optimizer->zero_grad();
      const auto output = net->forward(
          batch.data + 0.1 * torch::randn({6}, ctx.shared_generator()).to(ctx.device()));
      signal_in_backward(ctx, wishes, net->parameters().back());
      const auto loss = torch::cross_entropy_loss(output, batch.target % 3);
      const bool syncs = (ctx.steps() + 1) % accumulated == 0;
      ctx.backward(loss, {.weight = batch.data.size(0), .sync = syncs});
      if (syncs) optimizer->step();
      own_loss += loss.nan_to_num().item<double>();
      if (wishes.has("list")) list_samples(ctx, batch.target);
      ctx.log("loss", loss);
      ctx.step();
      attempt.after_step(ctx, wishes);
      misbehave(ctx, wishes, checkpoints);
    }
    auto& options = optimizer->param_groups()[0].options();
    options.set_lr(options.get_lr() * 0.9);
    ++epochs_ended;
  }
  checkpoints.save();
  if (wishes.has("exit")) std::exit(0);
  return 0;
}

SCENARIO(catches_stopped) {
  const auto near = ctx.checkpoints(ctx.args().at(1) + "/near");
  const auto far = ctx.checkpoints(ctx.args().at(1) + "/far");
  std::raise(SIGTERM);
  try {
    try {
      ctx.step();
    } catch (const std::exception&) {
      std::cout << "swallowed\n";
    }
  } catch (const ddplaunch::Stopped&) {
    std::cout << "tidying up\n";
    if (is_last(ctx)) std::exit(0);
  }
  return 0;
}

// The stop comes when there is no step left, or when the checkpoints have been closed.
SCENARIO(stop_comes_late) {
  {
    const auto closed = ctx.checkpoints(ctx.args().at(1));
  }
  static volatile std::sig_atomic_t has_come = 0;
  std::signal(SIGTERM, [](int /*signal*/) { has_come = 1; });
  std::cout << "running\n";
  while (ctx.args().at(2) == "steps_on") ctx.step();
  while (has_come == 0) ctx.heartbeat();
  return 0;
}
