#include <ddplaunch/ddplaunch.h>
#include <torch/torch.h>

static int train(ddplaunch::Context& ctx) {
  ctx.seed(0);
  const auto points = torch::randn({4096, 2}, ctx.shared_generator());  // The same on all ranks.
  const auto inside_circle = (points.square().sum(1) < 1.4).to(torch::kLong);
  auto loader = ctx.loader(points, inside_circle,
                           {.global_batch_size = 128, .shuffle = true, .dummy_batches = true});

  torch::nn::Sequential net(torch::nn::Linear(2, 32), torch::nn::ReLU(), torch::nn::Linear(32, 2));
  ctx.replicate(net);  // Moves it to this rank's device, and gives it rank 0's weights.
  ddplaunch::AdamW optimizer(net->parameters(), torch::optim::AdamWOptions(1e-2));

  for (const auto epoch : loader.epochs(10)) {
    for (auto& batch : loader) {  // This rank's slice, already on its device.
      optimizer.zero_grad();
      const auto loss = torch::cross_entropy_loss(net->forward(batch.data), batch.target);
      ctx.backward(loss, {.weight = loader.slice_size()});  // In place of loss.backward().
      optimizer.step();
      ctx.log("loss", loss);
      ctx.step();
    }
    if (ctx.is_main()) std::cout << "finished epoch " << epoch << '\n';
  }
  return 0;
}
DDPLAUNCH_MAIN(train)
