#include <ATen/ATen.h>
#include <ddplaunch/optim.h>
#include <ddplaunch/sharded.h>
#include <ddplaunch/tensor_parallel.h>

#include "worker/check/self_check.h"

namespace ddplaunch {
namespace {

constexpr std::int64_t kCheckWidth = 32;
constexpr std::int64_t kCheckEpochs = 20;
// A GPU may multiply in TF32, with 10 bits. A lost or doubled rank is off by far more.
constexpr double kGradientTolerance = 1e-2;

struct CheckNet : torch::nn::Module {
  CheckNet()
      : hidden(register_parameter("hidden", at::randn({kCheckWidth, kCheckWidth}) / 8)),
        out(register_parameter("out", at::randn({kCheckWidth, 1}) / 8)) {}

  at::Tensor loss(const at::Tensor& data, const at::Tensor& targets) const {
    return (data.mm(hidden).tanh().mm(out) - targets).square().mean();
  }

  at::Tensor hidden;
  at::Tensor out;
};

void require_gradient_of_one_process(const CheckNet& net, const at::Tensor& data,
                                     const at::Tensor& targets) {
  const CheckNet alone;
  alone.hidden.detach().copy_(net.hidden.detach());
  alone.out.detach().copy_(net.out.detach());
  alone.loss(data, targets).backward();
  const at::Tensor& expected = alone.hidden.grad();
  const auto error = ((net.hidden.grad().cpu() - expected).norm() / expected.norm()).item<double>();
  if (error <= kGradientTolerance) return;
  throw Error("the reduced gradient is off by {:.3g} times the size of one process's.", error);
}

void require_same_bits_as_main(Context& ctx, const CheckNet& net) {
  for (const auto& parameter : net.named_parameters()) {
    const at::Tensor own = parameter->detach().cpu().view(at::kInt);
    const at::Tensor mains = own.clone();
    ctx.broadcast(mains);
    if (own.equal(mains)) continue;
    throw Error(
        "after {} steps, {} values of parameter '{}' differ from rank 0's. Look for a faulty "
        "device, or for ranks on different models of processor.",
        ctx.steps(), own.ne(mains).sum().item<std::int64_t>(), parameter.key());
  }
}

struct ParallelCheckNet : torch::nn::Module {
  ParallelCheckNet(Context& ctx, const torch::nn::Linear& first, const torch::nn::Linear& second)
      : column(register_module("column", ColumnParallelLinear(ctx, first))),
        row(register_module("row", RowParallelLinear(ctx, second))) {}

  at::Tensor forward(const at::Tensor& data) { return row(column(data).tanh()); }

  ColumnParallelLinear column;
  RowParallelLinear row;
};

}  // namespace

void check_mesh(Context& ctx, World& world) {
  const int tensor = ctx.world_size() % 2 == 0 ? 2 : 1;
  const bool has_one_node = world.rendezvous().nodes().back() == 0;
  const int data_ranks = ctx.world_size() / tensor;
  world.init_mesh({.replicate = has_one_node && data_ranks % 2 == 0 ? 2 : 0, .tensor = tensor});
  ctx.seed(0);
  const at::Tensor data =
      at::randn({std::int64_t{2} * data_ranks + 1, kCheckWidth}, ctx.shared_generator());
  const torch::nn::Linear first(kCheckWidth, kCheckWidth + 1);
  const torch::nn::Linear second(kCheckWidth + 1, 1);
  Tensors alone;
  for (const at::Tensor& own : {first->weight, first->bias, second->weight, second->bias}) {
    ctx.broadcast(own);
    alone.push_back(own.detach().clone().requires_grad_());
  }
  const auto expected = [&] {
    return at::linear(at::linear(data, alone[0], alone[1]).tanh(), alone[2], alone[3]);
  };
  const at::Tensor before = expected();
  (before - 1).square().mean().backward();
  SGD(alone, 0.1).step();

  Sharded net(ctx, std::make_shared<ParallelCheckNet>(ctx, first, second));
  ctx.replicate(net);
  const at::Tensor own = ctx.scatter(data);
  ctx.backward((net(own) - 1).square().mean(), {.weight = own.size(0)});
  SGD(net->parameters(), 0.1).step();
  const at::NoGradGuard no_grad;
  const at::Tensor after = net(data.to(ctx.device())).cpu();
  const auto error = ((after - expected()).norm() / (before - expected()).norm()).item<double>();
  if (error <= kGradientTolerance) return;
  throw Error("a step on a mesh is off by {:.3g} times the size of one process's.", error);
}

void check_training(Context& ctx) {
  ctx.seed(0);
  const std::int64_t samples = std::int64_t{8} * ctx.world_size() + 1;  // Slices are uneven.
  const at::Tensor data = at::randn({samples, kCheckWidth}, ctx.shared_generator());
  const at::Tensor targets = data.narrow(1, 0, 1) / 2;
  auto loader = ctx.loader(data, targets, {.global_batch_size = samples, .workers = 1});

  const auto net = std::make_shared<CheckNet>();  // Each rank starts with different weights.
  ctx.replicate(net, {.check_drift = false});     // We compare every bit below.
  AdamW optimizer(net->parameters(), torch::optim::AdamWOptions(1e-2));
  std::vector<double> losses;
  for (const std::int64_t epoch : loader.epochs(kCheckEpochs)) {
    for (auto& batch : loader) {
      optimizer.zero_grad();
      const at::Tensor loss = net->loss(batch.data, batch.target);
      ctx.backward(loss, {.weight = batch.data.size(0)});
      if (epoch == 0) require_gradient_of_one_process(*net, data, targets);
      optimizer.step();
      ctx.step();
      losses.push_back(ctx.mean(loss.item<double>()));
    }
  }
  require_same_bits_as_main(ctx, *net);
  if (losses.back() < losses.front() / 2) return;
  throw Error("the loss went from {:.3g} to {:.3g} in {} steps, and should have halved.",
              losses.front(), losses.back(), ctx.steps());
}

}  // namespace ddplaunch
