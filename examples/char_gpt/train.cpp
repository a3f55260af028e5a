// Trains a small GPT on the characters of any text files, and then lets it write.

#include <ddplaunch/ddplaunch.h>
#include <torch/torch.h>

#include <algorithm>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "../flags.h"
#include "corpus.h"
#include "gpt.h"

namespace {

constexpr std::int64_t kWarmUpSteps = 20;
constexpr double kTemperature = 0.6;

struct Flags {
  std::vector<std::string> files;
  GptShape shape;
  std::int64_t steps = 800;
  std::int64_t batch = 32;
  double learning_rate = 5e-3;
  std::int64_t sample_length = 400;
  int tensor = 1;
  bool hybrid = false;
  bool split = false;
  bool graph = false;
  torch::Dtype dtype = torch::kFloat;
};

void declare(CLI::App& app, Flags& flags) {
  const CLI::Range positive(1, 1'000'000'000, "POSITIVE");
  app.option_defaults()->always_capture_default();
  app.add_option("files", flags.files, "UTF-8 text files")->required()->default_str("");
  app.add_option("--steps", flags.steps, "Optimizer steps")->check(positive);
  app.add_option("--batch", flags.batch, "Passages a step, over all ranks")->check(positive);
  app.add_option("--lr", flags.learning_rate, "Peak learning rate")->check(CLI::PositiveNumber);
  app.add_option("--context", flags.shape.context, "Characters a passage")->check(positive);
  app.add_option("--width", flags.shape.width, "A multiple of 4")->check(positive);
  app.add_option("--layers", flags.shape.layers, "Transformer blocks")->check(positive);
  app.add_option("--sample", flags.sample_length, "Characters to write at the end");
  app.add_flag("--split", flags.split, "Divide gradients and optimizer state among the ranks");
  app.add_flag("--shard", flags.shape.is_sharded, "Divide the blocks' weights too");
  app.add_flag("--hybrid", flags.hybrid, "Divide those only within each node");
  app.add_option("--tensor", flags.tensor, "Divide each layer among this many ranks, up to 4")
      ->check(positive);
  app.add_flag("--recompute", flags.shape.recomputes, "Keep no activations within the blocks");
  app.add_flag("--graph", flags.graph, "On GPUs, replay each step as a CUDA graph")
      ->excludes("--recompute");
  app.add_flag_callback("--bfloat16", [&] { flags.dtype = torch::kBFloat16; }, "Mixed precision");
}

// Up in a line, and then down in a line to a tenth.
double learning_rate_at(std::int64_t step, const Flags& flags) {
  const double warm = std::min(1.0, static_cast<double>(step + 1) / kWarmUpSteps);
  const double done = static_cast<double>(step) / static_cast<double>(flags.steps);
  return flags.learning_rate * warm * (1 - 0.9 * done);
}

std::string write_sample(ddplaunch::Context& ctx, Gpt& gpt, const Corpus& corpus,
                         const Flags& flags) {
  const torch::NoGradGuard no_grad;
  auto recent =
      torch::full({1, 1}, corpus.tokens.back(), torch::device(ctx.device()).dtype(torch::kLong));
  std::string text;
  for (std::int64_t written = 0; written < flags.sample_length; ++written) {
    const auto scores = ddplaunch::gather_features(ctx, gpt(recent).select(1, -1));
    const auto next = (scores / kTemperature).softmax(1).multinomial(1);
    text += corpus.alphabet[static_cast<std::size_t>(next.item<std::int64_t>())];
    recent = torch::cat({recent, next}, 1).slice(1, -flags.shape.context);
  }
  return text;
}

int train(ddplaunch::Context& ctx) {
  Flags flags;
  CLI::App app("Trains a character-level GPT.", "char_gpt.so");
  declare(app, flags);
  if (const auto code = parse_flags(ctx, app)) return *code;
  if (flags.shape.width % flags.shape.heads != 0) {
    throw ddplaunch::PermanentFailure(
        "--width must be a multiple of 4, the number of attention heads.");
  }

  const Corpus corpus = read_corpus(flags.files);
  const std::int64_t context = flags.shape.context;
  if (std::ssize(corpus.tokens) <= context) {
    throw ddplaunch::PermanentFailure("the text has " + std::to_string(corpus.tokens.size()) +
                                      " characters, but it needs more than --context, which is " +
                                      std::to_string(context) +
                                      ". Give more text, or lower --context.");
  }
  flags.shape.alphabet = std::ssize(corpus.alphabet);

  if (flags.hybrid || flags.tensor > 1) {
    ctx.init_mesh({.replicate = flags.hybrid ? 0 : 1, .tensor = flags.tensor});
  }
  ctx.seed(0);
  // A passage starts at every character, and its target is the same passage one further on.
  const auto passages = torch::tensor(corpus.tokens).unfold(0, context + 1, 1);
  auto loader =
      ctx.loader(passages.narrow(1, 0, context), passages.narrow(1, 1, context),
                 {.global_batch_size = flags.batch, .shuffle = true, .dummy_batches = true});
  Gpt gpt(ctx, flags.shape);
  ctx.replicate(gpt, {.split = flags.split ? ddplaunch::Split::kState : ddplaunch::Split::kNone,
                      .static_graph = true,
                      .gather_16_bit = true});
  ddplaunch::AdamW optimizer(gpt->parameters(), torch::optim::AdamWOptions(flags.learning_rate));

  const auto learn = [&](const torch::Tensor& text, const torch::Tensor& next) {
    optimizer.zero_grad();
    const auto casts = ctx.autocast(flags.dtype);
    const auto loss = ddplaunch::parallel_cross_entropy(ctx, gpt(text).flatten(0, 1),
                                                        next.flatten(), flags.shape.alphabet);
    ctx.backward(loss, {.weight = loader.slice_size() * context});
    ctx.clip_and_step(optimizer, 1.0);
    ctx.log("loss", loss, loader.slice_size());
  };
  auto replay = ctx.capture(learn);

  ctx.expect_steps(flags.steps);
  while (ctx.steps() < flags.steps) {
    for (auto& batch : loader) {
      optimizer.param_groups()[0].options().set_lr(learning_rate_at(ctx.steps(), flags));
      if (flags.graph) {
        replay(batch.data, batch.target);
      } else {
        learn(batch.data, batch.target);
      }
      ctx.step();
      if (ctx.steps() == flags.steps) break;
    }
  }

  // On every rank, as a sharded block's forward needs them all.
  const std::string sample = write_sample(ctx, gpt, corpus, flags);
  if (ctx.is_main()) std::cout << "--- sample ---\n" << sample << "\n--------------\n";
  return 0;
}

}  // namespace

DDPLAUNCH_MAIN(train)
