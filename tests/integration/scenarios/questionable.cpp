// Trainers that get a warning, or advice with their error.

#include <sstream>

#include "tests/integration/scenarios/scenario.h"

namespace {

// Re-entrant activation checkpointing, as people write it themselves.
struct RunsAgain : torch::autograd::Function<RunsAgain> {
  static torch::Tensor forward(torch::autograd::AutogradContext* node, const torch::Tensor& x,
                               const torch::nn::Linear& its_layer) {
    layer = its_layer.ptr();
    node->save_for_backward({x});
    return layer->forward(x);
  }
  static std::vector<torch::Tensor> backward(torch::autograd::AutogradContext* node,
                                             const std::vector<torch::Tensor>& gradients) {
    const auto x = node->get_saved_variables()[0].detach().requires_grad_();
    const torch::AutoGradMode with_graph(true);
    layer->forward(x).backward(gradients[0]);
    return {x.grad(), {}};
  }

  static inline std::shared_ptr<torch::nn::LinearImpl> layer;
};

}  // namespace

SCENARIO(recomputes_by_hand) {
  const torch::nn::Linear inner(2, 2);
  torch::nn::Linear outer(2, 2);
  const torch::nn::Sequential net(outer, inner);
  ctx.replicate(net, {.find_unused = ctx.args().at(1) != "plain"});
  ctx.backward(RunsAgain::apply(outer(torch::ones({1, 2})), inner).sum(),
               {.sync = ctx.args().at(1) != "accumulate"});
  return 0;
}

// Its one argument is the size of the last batch.
SCENARIO(short_last_batch) {
  const std::int64_t samples = 4 + std::stoi(ctx.args().at(1));
  auto loader =
      ctx.loader(torch::randn({samples, 2}), torch::ones({samples}), {.global_batch_size = 4});
  torch::nn::BatchNorm1d net(2);
  ctx.replicate(net);
  for (auto& batch : loader) {
    const auto rows =
        batch.data.size(0) == 1 && samples == 5 ? batch.data.repeat({2, 1}) : batch.data;
    ctx.backward(net(rows.view({rows.size(0), -1})).sum(), {.weight = batch.data.size(0)});
  }
  return 0;
}

SCENARIO(questionable_calls) {
  ctx.seed(0);
  const torch::nn::Linear layer(2, 3);
  torch::nn::Sequential net(ddplaunch::Sharded(ctx, layer));
  const auto cache = net->register_buffer("cache", torch::zeros({1}));
  ctx.replicate(net);
  ddplaunch::AdamW optimizer(net->parameters());
  torch::nn::Module average;
  average.register_buffer("weight", net->parameters()[0].detach().clone());
  auto bank = torch::randn({300, 100});
  auto same = torch::ones({300, 100});
  auto checkpoints = ctx.checkpoints(ctx.args().at(1), {.every_steps = 1});
  checkpoints.track("net", net).track("average", average).track("bank", bank).track("same", same);
  net->parameters()[0].register_hook([](const torch::Tensor& /*gradient*/) {});
  for (int step = 0; step < 2; ++step) {
    cache.set_data(torch::zeros({1 + ctx.rank() + step}));
    const auto outputs = net->forward(torch::ones({1, 2}));
    ctx.all_gather(outputs.detach());
    if (ctx.args().at(2) == "cut") ctx.all_gather(outputs);
    ctx.backward(outputs.sum());
    optimizer.step();
    ctx.log("mean", torch::tensor(ctx.rank() == 0 ? 1.0 : NAN), ctx.rank() == 0 ? 1 : 0);
    ctx.log("mean", 6.0, 0.125);
    ctx.step();
  }
  std::ostringstream file;
  torch::save(optimizer, file);
  if (ctx.is_main() && ctx.args().at(2) == "save") torch::save(net, file);
  return 0;
}

SCENARIO(nan_in_the_last_step) {
  torch::nn::Linear net(2, 2);
  ctx.replicate(net);
  ddplaunch::SGD optimizer(net->parameters(), 0.1);
  ctx.backward(net(torch::full({1, 2}, NAN)).sum());
  optimizer.step();
  ctx.step();
  return 0;
}

// Arguments: a directory, and the value to offer as the best.
SCENARIO(offers_a_best) {
  const torch::nn::Linear net(2, 2);
  auto checkpoints = ctx.checkpoints(ctx.args().at(1));
  checkpoints.track("net", net).restore();
  checkpoints.save_if_best(std::stod(ctx.args().at(2)), ddplaunch::Best::kMin);
  return 0;
}
