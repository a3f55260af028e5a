// Groups and meshes: their mistakes, and a training run that can go on from a checkpoint.

#include <unistd.h>

#include <csignal>
#include <iomanip>
#include <iostream>

#include "tests/integration/parallel_net.h"
#include "tests/integration/scenarios/scenario.h"
#include "tests/integration/scenarios/wishes.h"

// For four ranks. Ranks 2 and 0 make one subgroup, in that order, and ranks 3 and 1 the other.
SCENARIO(subgroups) {
  const std::string& mistake = ctx.args().at(1);
  const bool is_odd = ctx.rank() % 2 == 1;
  const auto group = ctx.split(is_odd ? 1 : 0, -ctx.rank());
  const auto again = ctx.split(is_odd ? 1 : 0, ctx.rank());
  const auto own = torch::ones({20'001});
  const auto is = [&](int rank, const char* name) { return ctx.rank() == rank && mistake == name; };
  const torch::nn::Linear net(1, 1);
  ctx.replicate(net);

  // The odd ranks make more calls than the even ones.
  for (int call = 0; is_odd && call < 5; ++call) group.all_reduce(own);
  if (is(3, "hang")) pause();
  if (is(3, "return")) return 0;
  if (is(1, "other_group")) again.barrier();
  if (is(1, "no_sender")) group.receive(own, 0);
  if (is(3, "other_message")) group.send(torch::ones({2, 3}, torch::kLong), 1);
  if (is(1, "other_message")) group.receive(own, 0);
  group.all_reduce(own, is(1, "other_call") ? ddplaunch::Op::kMax : ddplaunch::Op::kSum);
  ctx.backward(net.ptr()->forward(torch::ones({1})));
  return 0;
}

// For a tensor axis of two ranks.
SCENARIO(tensor_parallel_mistake) {
  const std::string& mistake = ctx.args().at(1);
  const auto mesh = ctx.init_mesh({.tensor = 2});
  ddplaunch::ParallelEmbedding table(ctx, torch::nn::Embedding(7, 5));
  ddplaunch::ColumnParallelLinear column(ctx, torch::nn::Linear(5, 6));
  ddplaunch::RowParallelLinear row(ctx, torch::nn::Linear(6, 5));
  const torch::nn::Sequential net(table, column, row);
  ctx.replicate(net);
  ddplaunch::SGD optimizer(net->parameters(), 0.1);

  std::int64_t token = mistake == "own_batch" ? ctx.rank() : 1;
  if (mistake == "no_token") token = 7;
  auto hidden = column(table(torch::full({3}, token, torch::kLong)));
  if (mistake == "hook") hidden.retain_grad();
  if (mistake == "dropout") hidden = torch::dropout(hidden, 0.5, true);
  auto loss = row(hidden).square().mean();
  if (mistake == "penalty") loss = loss + column->weight.square().sum();
  if (mistake == "leaf") loss = loss * torch::ones({}).requires_grad_();
  ctx.backward(loss, {.weight = mistake == "weight" ? 1 + mesh.tensor.rank() : 1});
  optimizer.step();
  if (mistake == "drift" && is_last(ctx)) row->weight.detach()[0][0].add_(1);
  ctx.step();
  return 0;
}

// An epoch has 4 steps, and the last has one sample. It prints each step's loss.
SCENARIO(meshed) {
  const Wishes wishes(ctx.args());
  ctx.seed(0);
  ctx.init_mesh(
      {wishes.number("replicate", 0), wishes.number("shard", 0), wishes.number("tensor", 1)});
  const auto tokens =
      torch::randint(ParallelNet::kTokens, {2, 28, 3}, ctx.shared_generator(), torch::kLong);
  auto loader = ctx.loader(tokens[0], tokens[1], {.global_batch_size = 9, .shuffle = true});
  const auto net = std::make_shared<ParallelNet>(
      ctx, ParallelNetOptions{.is_parallel = wishes.has("tensor"),
                              .is_sharded = wishes.has("sharded"),
                              .dropout = wishes.has("dropout") ? 0.2 : 0});
  net->to(torch::kDouble);
  ctx.replicate(
      net, {.split = wishes.has("split") ? ddplaunch::Split::kState : ddplaunch::Split::kNone});
  ddplaunch::AdamW optimizer(net->parameters(), torch::optim::AdamWOptions(0.02).eps(1e-4));
  auto checkpoints = ctx.checkpoints(wishes.text("dir"), {.every_steps = 1000});
  checkpoints.track("model", net).track("optimizer", optimizer).track("loader", loader).restore();
  for ([[maybe_unused]] const auto epoch : loader.epochs(3)) {
    for (auto& batch : loader) {
      optimizer.zero_grad();
      const auto loss = net->loss(batch.data, batch.target);
      ctx.backward(loss, {.weight = batch.data.size(0)});
      ctx.clip_grad_norm(net->parameters(), 1);
      optimizer.step();
      const double mean = ctx.mean(loss.item<double>(), static_cast<double>(batch.data.size(0)));
      if (ctx.is_main()) std::cout << c10::str("loss ", std::setprecision(15), mean, "\n");
      ctx.log("logged", loss, batch.data.size(0));
      ctx.step();
      if (ctx.steps() == wishes.number("die") && is_first_attempt() && is_last(ctx)) {
        std::raise(SIGKILL);
      }
    }
  }
  checkpoints.save();
  return 0;
}

// For the stand-in for CUDA, which computes nothing.
SCENARIO(use_a_mesh_on_devices) {
  const auto mesh = ctx.init_mesh({.replicate = 2, .tensor = 2});
  const torch::nn::Sequential layers(ddplaunch::ColumnParallelLinear(ctx, torch::nn::Linear(8, 6)),
                                     ddplaunch::RowParallelLinear(ctx, torch::nn::Linear(6, 8)));
  ddplaunch::Sharded net(ctx, layers);
  ctx.replicate(net);
  const auto input = torch::ones({4, 8}, ctx.device());
  ctx.backward(net(input).sum());
  mesh.data.rank() == 0 ? mesh.data.send(input, 1) : mesh.data.receive(input, 0);
  std::ignore = mesh.data.all_to_all({input, input});
  std::ignore = mesh.tensor.reduce_scatter(input);
  return 0;
}
