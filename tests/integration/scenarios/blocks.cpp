// Models that are divided among the ranks.

#include <iostream>

#include "tests/bench/figures.h"
#include "tests/integration/scenarios/scenario.h"

// Prints how many of its 16 blocks the host has had to hold at once.
SCENARIO(build_block_by_block) {
  constexpr double kBlockMib = 16;
  const double before = peak_mib();
  torch::nn::Sequential net;
  for (int block = 0; block < 16; ++block) {
    net->push_back(ddplaunch::Sharded(ctx, torch::nn::Linear(2048, 2048)));
  }
  ctx.replicate(net);
  const auto blocks = torch::tensor((peak_mib() - before) / kBlockMib);
  ctx.all_reduce(blocks, ddplaunch::Op::kMax);
  if (ctx.is_main()) std::cout << "blocks held: " << blocks.item<double>() << '\n';
  return 0;
}

SCENARIO(mistake_with_blocks) {
  const std::string& how = ctx.args().at(1);
  ddplaunch::Sharded first(ctx, torch::nn::Linear(3, 3));
  ddplaunch::Sharded second(ctx, torch::nn::Linear(3, how == "shape" && is_last(ctx) ? 4 : 3));
  torch::nn::Sequential net(first, second, torch::nn::Linear(3, 1));
  if (how != "no_replica") ctx.replicate(net, {.split = ddplaunch::Split::kState});
  ddplaunch::SGD optimizer(net->parameters(), how == "rate" && is_last(ctx) ? 0.2 : 0.1);
  if (how == "lone_export" && ctx.is_main()) ddplaunch::export_weights(net, "never.safetensors");
  const auto input = torch::ones({2, 3}).requires_grad_(how == "stale");
  if (how == "order") is_last(ctx) ? first(second(input)) : second(first(input));

  auto loss = net->forward(input).sum();
  if (how == "penalty") loss = loss + first->parameters()[0].square().sum();
  if (how == "no_graph" && is_last(ctx)) ctx.backward(torch::zeros({}), {.weight = 0});
  ctx.backward(loss);
  loss = second(input).sum();
  optimizer.step();
  if (how == "stale") ctx.backward(loss + net->forward(input).sum());
  ctx.step();
  return 0;
}
