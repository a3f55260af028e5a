// Trainers for files that come from elsewhere: from an earlier release, or from Python.

#include <iomanip>
#include <iostream>

#include "tests/integration/scenarios/scenario.h"

namespace {

// As Net in python_weights_test.py.
struct TwinOfPython : torch::nn::Module {
  TwinOfPython() {
    register_module("embed", embed);
    register_module("conv", conv);
    register_module("norm", norm);
    register_parameter("head", embed->weight);
    conv->weight.set_data(conv->weight.contiguous(torch::MemoryFormat::ChannelsLast));
  }

  torch::nn::Embedding embed{7, 4};
  torch::nn::Conv2d conv{torch::nn::Conv2dOptions(4, 4, 3)};
  torch::nn::BatchNorm2d norm{4};
};

}  // namespace

// Arguments: the file to load, the file to export to, and a prefix.
SCENARIO(pass_weights_on) {
  TwinOfPython net;
  ctx.replicate(net);
  ddplaunch::load_weights(net, ctx.args().at(1), {.prefix = ctx.args().at(3)});
  ddplaunch::export_weights(net, ctx.args().at(2));
  ddplaunch::export_weights(net, ctx.args().at(2) + ".once", {.tied_once = true});
  return 0;
}

// It made tests/fixtures/checkpoint-v1, at two ranks, and printed what it must print after
// restoring that.
SCENARIO(every_kind_of_state) {
  ctx.seed(ctx.args().at(2) == "make" ? 5 : 6);
  auto loader = ctx.loader(torch::ones({10, 2}), torch::arange(10),
                           {.global_batch_size = 4, .shuffle = true});
  torch::nn::Sequential net(torch::nn::Linear(2, 2), torch::nn::BatchNorm1d(2));
  ctx.replicate(net, {.buffers = ddplaunch::Buffers::kLocal});
  ddplaunch::AdamW optimizer(net->parameters(), 0.5);
  auto tensor = torch::zeros({3}, torch::kBFloat16);
  double real = 0;
  std::string text;
  int own = 0;
  auto checkpoints = ctx.checkpoints(ctx.args().at(1), {.read_only = ctx.args().at(2) != "make"});
  checkpoints.track("model", net).track("optimizer", optimizer).track("loader", loader);
  checkpoints.track("tensor", tensor)
      .track("real", real)
      .track("text", text)
      .track_per_rank("own", own);

  const bool restored = checkpoints.restore();
  auto batch = loader.begin();
  if (!restored) {
    ctx.backward(net->forward(batch->data * torch::randn({2, 2})).pow(3).abs().sum());
    optimizer.step();
    ctx.step();
    checkpoints.save_if_best(0.25, ddplaunch::Best::kMin);
    optimizer.param_groups()[0].options().set_lr(0.125);
    std::tie(tensor, real, text, own) =
        std::tuple(tensor + 1.5, -2.5, "caf\u00e9", 10 + ctx.rank());
    checkpoints.save();
    ++batch;
  }
  const auto weight = net->parameters()[2];
  const auto& moments = static_cast<torch::optim::AdamWParamState&>(
      *optimizer.state().at(weight.unsafeGetTensorImpl()));
  std::cout << c10::str(
      "rank ", ctx.rank(), ": step ", ctx.steps(), " weight ", weight[0].item(), " mean ",
      net->buffers()[0][0].item(), " moment ", moments.exp_avg()[0].item(), " of ", moments.step(),
      " lr ", optimizer.param_groups()[0].options().get_lr(), " sample ", batch->target[0].item(),
      " draws ", torch::randint(1000, {}).item(), " ",
      torch::randint(1000, {}, ctx.shared_generator()).item(), " ", tensor[2].item(), " ", real,
      " ", text, " ", own, " best ", checkpoints.restore_best(), "\n");
  return 0;
}

// Arguments: a directory, a mode, the step to stop after, and "read" to leave the directory alone.
// What it prints does not depend on the mode or on the ranks. It made tests/fixtures/checkpoint-v2,
// at three ranks, in mode `both`, in two steps.
SCENARIO(sharded_training) {
  const std::string& mode = ctx.args().at(2);
  const bool only_reads = ctx.args().size() > 4;
  ctx.seed(only_reads ? 1 : 0);
  const torch::nn::Linear block(2, 5);
  torch::nn::Sequential net;
  mode == "sharded" || mode == "both" ? net->push_back(ddplaunch::Sharded(ctx, block))
                                      : net->push_back(block);
  net->push_back(torch::nn::Tanh());
  net->push_back(torch::nn::Linear(5, 1));
  net->to(torch::kDouble);
  ctx.replicate(net, {.split = mode == "split" || mode == "both" ? ddplaunch::Split::kState
                                                                 : ddplaunch::Split::kNone});
  ddplaunch::AdamW optimizer(net->parameters(), 0.1);
  auto scaler = ctx.loss_scaler({.growth_steps = 3});
  auto checkpoints = ctx.checkpoints(ctx.args().at(1), {.read_only = only_reads});
  checkpoints.track("model", net).track("optimizer", optimizer).track("scaler", scaler).restore();

  const auto points = torch::arange(14, torch::kDouble).sin().view({7, 2});
  while (ctx.steps() < std::stoi(ctx.args().at(3))) {
    optimizer.zero_grad();
    const auto own = ctx.scatter(points);
    scaler.backward((net->forward(own) - 1).square().mean(), {.weight = own.size(0)});
    scaler.step(optimizer);
    ctx.step();
  }
  if (!only_reads) checkpoints.save();
  const auto output = net->forward(points.to(ctx.device())).sum().item<double>();
  std::cout << c10::str(std::fixed, std::setprecision(8), "output ", output, " scale ",
                        scaler.scale(), "\n");
  return 0;
}

// Arguments: a directory, a mode, and "make" or "read". It made tests/fixtures/checkpoint-v3, at
// three ranks, in mode `sharded`. It then went on, and printed what it must print after a restore.
SCENARIO(frozen_base) {
  const bool makes = ctx.args().at(3) == "make";
  const torch::nn::Linear block(2, 5);
  block->weight.requires_grad_(false).copy_((torch::arange(10).view({5, 2}) - 4) / 8);
  torch::nn::Sequential net;
  ctx.args().at(2) == "sharded" ? net->push_back(ddplaunch::Sharded(ctx, block))
                                : net->push_back(block);
  ctx.replicate(net);
  ddplaunch::SGD optimizer(net->parameters(), makes ? 0.5 : 9);
  ddplaunch::WarmupLR scheduler(optimizer, {.warmup_steps = 1, .total_steps = 4});
  auto checkpoints = ctx.checkpoints(ctx.args().at(1), {.read_only = !makes, .trained_only = true});
  checkpoints.track("model", net).track("optimizer", optimizer).track("scheduler", scheduler);
  checkpoints.restore();

  const auto point = torch::ones({1, 2}, ctx.device());
  const auto train = [&] {
    for (int step = 0; step < 2; ++step) {
      optimizer.zero_grad();
      ctx.backward(net->forward(point).square().mean());
      optimizer.step();
      scheduler.step();
      ctx.step();
    }
  };
  train();
  if (makes) {
    checkpoints.save();
    train();
  }
  std::cout << c10::str(std::fixed, std::setprecision(4), "output ",
                        net->forward(point).sum().item<double>(), "\n");
  return 0;
}
