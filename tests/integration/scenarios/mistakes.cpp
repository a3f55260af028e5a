// Mistakes that would let the ranks drift apart.

#include <iostream>
#include <sstream>

#include "tests/integration/scenarios/scenario.h"

namespace {

struct NetImpl : torch::nn::Module {
  explicit NetImpl(std::int64_t width = 4)
      : body(register_module("body", torch::nn::Linear(3, width))),
        head(register_module("head", torch::nn::Linear(width, 1))) {}

  torch::Tensor loss() {
    return head(body(torch::ones({2, 3}, body->weight.options()))).square().mean();
  }

  torch::nn::Linear body;
  torch::nn::Linear head;
};
TORCH_MODULE(Net);

Net replicated(ddplaunch::Context& ctx) {
  Net net;
  ctx.replicate(net);
  return net;
}

std::unique_ptr<torch::optim::Optimizer> optimizer_named(
    const std::string& name, const std::vector<torch::Tensor>& parameters) {
  if (name == "fused") return std::make_unique<ddplaunch::AdamW>(parameters);
  if (name == "stock_adam") return std::make_unique<torch::optim::Adam>(parameters);
  return std::make_unique<torch::optim::SGD>(parameters, 0.1);
}

}  // namespace

SCENARIO(models_differ) {
  const std::string how = is_last(ctx) ? ctx.args().at(1) : "";
  Net net(how == "shape" ? 5 : 4);
  if (how == "dtype") net->head->to(torch::kDouble);
  if (how == "frozen") net->head->bias.requires_grad_(false);
  if (how == "extra") net->head->register_buffer("extra", torch::ones(1));
  if (how == "layout") net->body->weight.set_data(net->body->weight.t().contiguous().t());
  ctx.replicate(net);
  if (how == "frozen_later") net->head->bias.requires_grad_(false);
  ctx.backward(net->loss());
  return 0;
}

SCENARIO(unused_parameter) {
  Net net = replicated(ctx);
  ctx.backward(net->loss());
  ctx.backward(is_last(ctx) ? net->body->bias.sum() + net->body->weight.sum() : net->loss());
  return 0;
}

SCENARIO(replaced_after_replicate) {
  Net net = replicated(ctx);
  ctx.backward(net->loss());
  if (is_last(ctx) && ctx.args().at(1) == "to") net->to(torch::kDouble);
  if (is_last(ctx) && ctx.args().at(1) == "load") {
    std::stringstream file;
    torch::save(net, file);
    torch::load(net, file);
  }
  ctx.backward(net->loss());
  return 0;
}

// Arguments: how the gradient stays local, the optimizer, and which call could notice the step.
SCENARIO(step_on_local_gradients) {
  Net net = replicated(ctx);
  const auto& how = ctx.args().at(1);
  static const auto scale = torch::ones({7}, torch::requires_grad());  // Outlives the return.
  const auto optimizer =
      optimizer_named(ctx.args().at(2), how == "stray" ? std::vector{scale} : net->parameters());
  const auto& next = ctx.args().at(3);
  for (int step = 0; step < (next == "return" ? 1 : 2); ++step) {
    if (how == "plain") net->loss().backward();
    if (how == "no_sync") ctx.backward(net->loss(), {.sync = false});
    if (how == "stray") ctx.backward(net->loss() * scale.mean());
    if (step == 1) std::cout << "went on\n";
    optimizer->step();
    optimizer->zero_grad();
    if (next == "step") ctx.step();
    if (next == "backward") ctx.backward(net->loss());
    if (next == "step" || next == "backward") std::cout << "went on\n";
  }
  return 0;
}

SCENARIO(mix_plain_and_reduced_gradients) {
  Net net = replicated(ctx);
  net->loss().backward();
  ctx.backward(net->loss());
  return 0;
}

SCENARIO(forget_to_replicate) {
  ctx.backward(Net()->loss());
  return 0;
}

SCENARIO(swallow_a_failed_backward) {
  Net net = replicated(ctx);
  try {
    ctx.backward(net->head->bias.sum());
  } catch (const std::exception&) {
    ctx.backward(net->loss());
  }
  return 0;
}

SCENARIO(backward_inside_backward) {
  Net net = replicated(ctx);
  const torch::Tensor loss = net->loss();
  const torch::Tensor inner_loss = net->head->bias.sum();
  loss.register_hook([&](const torch::Tensor& /*gradient*/) { inner_loss.backward(); });
  ctx.backward(loss);
  return 0;
}

// Arguments: who seeds, and whether the loop draws.
SCENARIO(random_numbers) {
  if (ctx.args().at(1) == "torch") torch::manual_seed(1);
  if (ctx.args().at(1) == "ctx") ctx.seed(1);
  Net net = replicated(ctx);
  for (int step = 0; step < 5; ++step) {
    ctx.backward(torch::dropout(net->loss(), 0.5, /*train=*/ctx.args().at(2) == "dropout"));
  }
  return 0;
}

// By one bit of one value.
SCENARIO(rank_0_drifts) {
  Net net;
  ctx.replicate(net, {.check_drift = ctx.args().at(1) == "checked"});
  for (; ctx.steps() < 100; ctx.step()) {
    if (ctx.is_main() && ctx.steps() == 20) net->head->bias.detach().view(torch::kInt).add_(1);
  }
  return 0;
}

SCENARIO(loaders_differ) {
  const auto samples = torch::ones({10 + ctx.rank()});
  ctx.loader(samples, samples, {.global_batch_size = 4});
  return 0;
}
