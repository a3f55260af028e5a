// A GAN that learns a ring of eight clusters: two replicas, each with its own optimizer.

#include <ddplaunch/ddplaunch.h>
#include <torch/torch.h>

#include <cmath>
#include <iostream>
#include <numbers>

namespace {

namespace nn = torch::nn;

constexpr std::int64_t kClusters = 8;
constexpr double kSpread = 0.05;
constexpr std::int64_t kNoise = 16;
constexpr std::int64_t kWidth = 64;
constexpr std::int64_t kEpochs = 30;

torch::Tensor centres() {
  const auto angles = torch::arange(kClusters) * (2 * std::numbers::pi / kClusters);
  return 2 * torch::stack({angles.cos(), angles.sin()}, 1);
}

nn::Sequential make_net(std::int64_t inputs, std::int64_t outputs) {
  nn::Sequential net;
  for (const std::int64_t width : {inputs, kWidth, kWidth}) {
    net->push_back(nn::Linear(width, kWidth));
    net->push_back(nn::LeakyReLU(nn::LeakyReLUOptions().negative_slope(0.2)));
  }
  net->push_back(nn::Linear(kWidth, outputs));
  return net;
}

// Each rank draws its own points, and the counts are added up.
void judge(ddplaunch::Context& ctx, nn::Sequential& generator) {
  const torch::NoGradGuard no_grad;
  const auto points = generator->forward(torch::randn({2000, kNoise}, ctx.device())).cpu();
  const auto shares = torch::cdist(points, centres()).lt(4 * kSpread).to(torch::kFloat).mean(0);
  ctx.all_reduce(shares, ddplaunch::Op::kMean);
  if (!ctx.is_main()) return;
  std::cout << "clusters found: " << shares.gt(0.02).sum().item<int>() << " of " << kClusters
            << ", with " << shares.sum().mul(100).item<int>() << "% of the points\n";
}

int train(ddplaunch::Context& ctx) {
  ctx.seed(0);  // The ranks draw different noise, and the same from the shared generator.
  const auto clusters = torch::arange(25'600) % kClusters;
  const auto points = centres().index_select(0, clusters) +
                      kSpread * torch::randn({clusters.size(0), 2}, ctx.shared_generator());
  auto loader = ctx.loader(points, clusters,
                           {.global_batch_size = 256, .shuffle = true, .dummy_batches = true});

  auto generator = make_net(kNoise, 2);
  auto critic = make_net(2, 1);
  auto& generator_replica = ctx.replicate(generator);
  ctx.replicate(critic);
  const auto options = torch::optim::AdamOptions(1e-3).betas({0.5, 0.999});
  ddplaunch::Adam generator_optimizer(generator->parameters(), options);
  ddplaunch::Adam critic_optimizer(critic->parameters(), options);

  for (const auto epoch : loader.epochs(kEpochs)) {
    // The critic sees through a blur that fades, or the generator would settle on a few clusters.
    const double blur = std::pow(0.85, epoch);
    const auto realism = [&](const torch::Tensor& samples) {
      return critic->forward(samples + blur * torch::randn_like(samples));
    };
    for (auto& batch : loader) {
      const std::int64_t count = loader.slice_size();
      const auto fakes =
          generator->forward(torch::randn({batch.data.size(0), kNoise}, ctx.device()));

      // These losses do not reach the generator, so only the critic's gradients are exchanged.
      critic_optimizer.zero_grad();
      const auto on_real = torch::softplus(-realism(batch.data)).mean();
      ctx.backward(on_real, {.weight = count, .sync = false});
      const auto on_fakes = torch::softplus(realism(fakes.detach())).mean();
      ctx.backward(on_fakes, {.weight = count, .extra_term = true});  // Adds to the first.
      critic_optimizer.step();

      // This one passes through the critic, which is not to learn from it.
      generator_optimizer.zero_grad();
      const auto generator_loss = torch::softplus(-realism(fakes)).mean();
      ctx.backward(generator_loss, {.weight = count, .only = {generator_replica}});
      generator_optimizer.step();

      ctx.log("critic", on_real + on_fakes, count);
      ctx.log("generator", generator_loss, count);
      ctx.step();
    }
  }
  judge(ctx, generator);
  return 0;
}

}  // namespace

DDPLAUNCH_MAIN(train)
