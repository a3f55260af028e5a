// Trains a convolutional network on Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research).

#include <ddplaunch/ddplaunch.h>
#include <torch/torch.h>

#include <cmath>
#include <filesystem>
#include <iostream>
#include <string>

#include "../flags.h"
#include "idx_file.h"

namespace {

namespace nn = torch::nn;
using Batch = torch::data::Example<>;

constexpr std::int64_t kClasses = 10;
// Of the training set's pixels, on a scale from 0 to 1.
constexpr double kPixelMean = 0.2860;
constexpr double kPixelDeviation = 0.3530;

torch::Tensor read_tensor(const std::filesystem::path& path,
                          const std::vector<std::int64_t>& item_shape) {
  IdxArray array = read_idx_file(path, item_shape);
  return torch::from_blob(array.values.data(), array.shape, torch::kByte).clone();
}

// The images stay bytes until they are on the device, which is a quarter of the traffic.
Batch read_split(const std::filesystem::path& folder, const std::string& split) {
  const auto labels_file = folder / (split + "-labels-idx1-ubyte");
  const auto images = read_tensor(folder / (split + "-images-idx3-ubyte"), {28, 28});
  const auto labels = read_tensor(labels_file, {}).to(torch::kLong);
  if (images.size(0) != labels.size(0) || (labels >= kClasses).any().item<bool>()) {
    throw ddplaunch::PermanentFailure(
        labels_file.string() + " does not hold a label from 0 to 9 for each of the " +
        std::to_string(images.size(0)) + " images. Get both files again.");
  }
  return {images.unsqueeze(1), labels};
}

torch::Tensor normalized(const torch::Tensor& images) {
  return (images / 255.0 - kPixelMean) / kPixelDeviation;
}

nn::Sequential make_network() {
  return nn::Sequential(nn::Conv2d(nn::Conv2dOptions(1, 32, 3).padding(1)), nn::ReLU(),
                        nn::MaxPool2d(2), nn::Conv2d(nn::Conv2dOptions(32, 64, 3).padding(1)),
                        nn::ReLU(), nn::MaxPool2d(2), nn::Flatten(), nn::Linear(64 * 7 * 7, 128),
                        nn::ReLU(), nn::Linear(128, kClasses));
}

// Exact at any world size: each image is seen once, and the counts are added as integers.
double accuracy(ddplaunch::Context& ctx, nn::Sequential& net, ddplaunch::Loader<Batch>& loader) {
  const torch::NoGradGuard no_grad;
  std::int64_t right = 0;
  std::int64_t seen = 0;
  for (auto& batch : loader) {
    const auto is_right = net->forward(normalized(batch.data)).argmax(1) == batch.target;
    right += is_right.narrow(0, 0, loader.slice_size()).sum().item<std::int64_t>();
    seen += loader.slice_size();
  }
  const auto all_right = static_cast<double>(ctx.sum(right));
  return all_right / static_cast<double>(ctx.sum(seen));
}

struct Flags {
  std::string data = "/usr/share/datasets/fashion-mnist";
  std::string checkpoints = "runs/fashion_mnist";
  std::int64_t epochs = 10;
  std::int64_t patience = 2;
  std::int64_t batch_size = 128;
  double learning_rate = 2e-3;
  bool test_only = false;
};

void declare(CLI::App& app, Flags& flags) {
  const CLI::Range positive(1, 1'000'000, "POSITIVE");
  app.option_defaults()->always_capture_default();
  app.add_option("--data", flags.data, "The folder with the four IDX files");
  app.add_option("--checkpoints", flags.checkpoints, "Where to save, and to go on from");
  app.add_option("--epochs", flags.epochs, "Passes over the data, at most")->check(positive);
  app.add_option("--patience", flags.patience, "Epochs with no new best, after which it stops")
      ->check(positive);
  app.add_option("--batch", flags.batch_size, "Images a step, over all ranks");
  app.add_option("--lr", flags.learning_rate, "The first step's learning rate")
      ->check(CLI::PositiveNumber);
  app.add_flag("--test-only", flags.test_only, "Test the best model that was saved, and no more");
}

// It depends on the step alone, and so is right after any restart. It halves every 1000.
double learning_rate_at(std::int64_t step, const Flags& flags) {
  return flags.learning_rate * std::exp2(-static_cast<double>(step) / 1000);
}

// Trains until the accuracy on a twelfth of the images, which it never learns from, stops rising.
void fit(ddplaunch::Context& ctx, nn::Sequential& net, const Flags& flags) {
  const Batch all = read_split(flags.data, "train");
  const std::int64_t cut = all.data.size(0) - all.data.size(0) / 12;
  auto loader =
      ctx.loader(all.data.slice(0, 0, cut), all.target.slice(0, 0, cut),
                 {.global_batch_size = flags.batch_size, .shuffle = true, .dummy_batches = true});
  auto validation = ctx.loader(all.data.slice(0, cut), all.target.slice(0, cut),
                               {.global_batch_size = flags.batch_size, .dummy_batches = true});
  ddplaunch::AdamW optimizer(net->parameters());
  std::int64_t epochs_since_best = 0;

  auto checkpoints = ctx.checkpoints(flags.checkpoints, {.every_steps = 500});
  checkpoints.track("model", net).track("optimizer", optimizer).track("loader", loader);
  checkpoints.track("epochs_since_best", epochs_since_best);
  checkpoints.restore();

  for (const auto epoch : loader.epochs(flags.epochs)) {
    if (epochs_since_best >= flags.patience) {
      if (ctx.is_main()) std::cout << "stopping early, after epoch " << epoch << '\n';
      break;
    }
    for (auto& batch : loader) {
      optimizer.param_groups()[0].options().set_lr(learning_rate_at(ctx.steps(), flags));
      optimizer.zero_grad();
      const auto loss =
          torch::cross_entropy_loss(net->forward(normalized(batch.data)), batch.target);
      ctx.backward(loss, {.weight = loader.slice_size()});
      optimizer.step();
      ctx.log("loss", loss, loader.slice_size());
      ctx.step();
    }
    const double score = accuracy(ctx, net, validation);
    if (ctx.is_main()) {
      std::cout << "epoch " << epoch + 1 << "  validation accuracy " << score << '\n';
    }
    const bool is_best = checkpoints.save_if_best(score, ddplaunch::Best::kMax);
    epochs_since_best = is_best ? 0 : epochs_since_best + 1;
  }
  checkpoints.save();  // So that running it again does not train again.
  checkpoints.wait();
}

int train(ddplaunch::Context& ctx) {
  Flags flags;
  CLI::App app("Trains a convolutional network on Fashion-MNIST.", "fashion_mnist.so");
  declare(app, flags);
  if (const auto code = parse_flags(ctx, app)) return *code;

  ctx.seed(0);
  const Batch test = read_split(flags.data, "t10k");
  auto test_loader = ctx.loader(test.data, test.target,
                                {.global_batch_size = flags.batch_size, .dummy_batches = true});
  nn::Sequential net = make_network();
  ctx.replicate(net);
  if (!flags.test_only) fit(ctx, net, flags);

  if (!ctx.checkpoints(flags.checkpoints, {.read_only = true}).track("model", net).restore_best()) {
    throw ddplaunch::PermanentFailure(flags.checkpoints +
                                      " has no best model yet. Train one first.");
  }
  const double score = accuracy(ctx, net, test_loader);
  if (ctx.is_main()) std::cout << "test accuracy " << score << '\n';
  return 0;
}

}  // namespace

DDPLAUNCH_MAIN(train)
