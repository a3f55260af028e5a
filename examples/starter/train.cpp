#include <ddplaunch/ddplaunch.h>
#include <torch/torch.h>

#include <iostream>
#include <numbers>
#include <utility>

namespace {

constexpr std::int64_t kEpochs = 20;
constexpr std::int64_t kClasses = 3;

// Points, and the spiral that each lies on. Every rank holds all the data, and the loader slices
// it.
std::pair<torch::Tensor, torch::Tensor> make_spirals(std::int64_t count, at::Generator random) {
  const auto labels = torch::arange(count) % kClasses;
  const auto radius = torch::rand({count}, random);
  const auto angle =
      2 * std::numbers::pi * (labels.div(kClasses) + radius) + 0.3 * torch::randn({count}, random);
  return {torch::stack({radius * angle.cos(), radius * angle.sin()}, 1), labels};
}

struct NetImpl : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return out(middle(in(x).relu()).relu()); }

  torch::nn::Linear in = register_module("in", torch::nn::Linear(2, 128));
  torch::nn::Linear middle = register_module("middle", torch::nn::Linear(128, 128));
  torch::nn::Linear out = register_module("out", torch::nn::Linear(128, kClasses));
};
TORCH_MODULE(Net);

// Each rank judges its own slices, and all get the same answer.
double accuracy(ddplaunch::Context& ctx, Net& net,
                ddplaunch::Loader<torch::data::Example<>>& loader) {
  const torch::NoGradGuard no_grad;
  net->eval();
  std::int64_t right = 0;
  std::int64_t seen = 0;
  for (auto& batch : loader) {
    const auto is_right = net(batch.data).argmax(1).eq(batch.target);
    right += is_right.narrow(0, 0, loader.slice_size()).sum().item<std::int64_t>();
    seen += loader.slice_size();
  }
  net->train();
  return static_cast<double>(ctx.sum(right)) / static_cast<double>(ctx.sum(seen));
}

int train(ddplaunch::Context& ctx) {
  ctx.seed(0);
  const auto [points, labels] = make_spirals(60'000, ctx.shared_generator());
  const auto [test_points, test_labels] = make_spirals(3'000, ctx.shared_generator());
  // If the last batch has no samples for a rank, that rank gets a dummy batch whose size counts as
  // 0.
  auto loader = ctx.loader(points, labels,
                           {.global_batch_size = 256, .shuffle = true, .dummy_batches = true});
  auto test_loader =
      ctx.loader(test_points, test_labels, {.global_batch_size = 1024, .dummy_batches = true});

  Net net;
  ctx.replicate(net);  // Moves it to this rank's device, and gives it rank 0's weights.
  ddplaunch::AdamW optimizer(net->parameters(), torch::optim::AdamWOptions(1e-3));

  auto checkpoints = ctx.checkpoints("runs/checkpoints", {.every_steps = 1000});
  checkpoints.track("model", net).track("optimizer", optimizer).track("loader", loader);
  checkpoints.restore();  // False when there is nothing yet.

  for ([[maybe_unused]] const auto epoch : loader.epochs(kEpochs)) {
    for (auto& batch : loader) {  // This rank's slice, already on its device.
      optimizer.zero_grad();
      const auto loss = torch::cross_entropy_loss(net(batch.data), batch.target);
      ctx.backward(loss, {.weight = loader.slice_size()});  // In place of loss.backward().
      optimizer.step();
      ctx.log("loss", loss, loader.slice_size());
      ctx.step();  // Saves when it is time, or when asked to.
    }
    ctx.log("accuracy", accuracy(ctx, net, test_loader));
  }
  checkpoints.save();

  ddplaunch::export_weights(net, "runs/net.safetensors");
  if (ctx.is_main()) std::cout << "The weights are in runs/net.safetensors.\n";
  return 0;
}

}  // namespace

DDPLAUNCH_MAIN(train)
