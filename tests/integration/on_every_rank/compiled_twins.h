#pragma once

#include <cstdlib>
#include <map>

#include "tests/integration/on_every_rank/mode_twins.h"

// A file that compiled_models.py has written.
inline std::filesystem::path exported_model(const std::string& name) {
  const char* folder = std::getenv("COMPILED_MODELS");
  if (folder == nullptr) throw std::runtime_error("set COMPILED_MODELS: see compiled_models.py");
  const auto simulated = std::filesystem::path(folder) / "simulated" / (name + ".ddpm");
  return ctx().device().is_privateuseone() && exists(simulated)
             ? simulated
             : std::filesystem::path(folder) / (name + ".ddpm");
}

inline ddplaunch::CompiledModule load_exported(const std::string& name, Mode mode,
                                               bool recompute = false) {
  return ddplaunch::CompiledModule(
      exported_model(name),
      {.shard_blocks = shards(mode) ? &ctx() : nullptr, .recompute_blocks = recompute});
}

// The file's weights, for a plain forward that plays the one process.
struct PlainWeights {
  explicit PlainWeights(const std::string& name) : source(exported_model(name)) {
    source->to(ctx().device());
  }

  torch::Tensor operator[](const std::string& name) const {
    const auto parameters = source->named_parameters();
    return parameters.contains(name) ? parameters[name] : source->named_buffers()[name];
  }

  ddplaunch::CompiledModule source;
};

struct TaggedBatch {
  static TaggedBatch draw(std::int64_t rows, std::int64_t length) {
    const auto below = [](std::int64_t end, at::IntArrayRef shape) {
      return torch::randint(end, shape, ctx().shared_generator(), torch::kLong);
    };
    const auto mask = torch::arange(length).le(below(length, {rows, 1}));
    return {below(13, {rows, length}).to(ctx().device()),
            below(13, {rows, length}).masked_fill(~mask, -100).to(ctx().device()),
            mask.to(ctx().device())};
  }

  std::vector<torch::Tensor> inputs() const { return {tokens, labels, mask}; }

  torch::Tensor tokens;
  torch::Tensor labels;
  torch::Tensor mask;
};

inline torch::Tensor tagger_logits(const PlainWeights& weights, const TaggedBatch& batch) {
  const auto mask = batch.mask.unsqueeze(-1).to(torch::kDouble);
  const auto places = torch::arange(batch.tokens.size(1), mask.options()).unsqueeze(1);
  auto x = torch::embedding(weights["embedding.weight"], batch.tokens) + places / 8;
  for (const std::string block : {"blocks.0.", "blocks.1.", "blocks.2."}) {
    const auto at = [&](const char* name) { return weights[block + name]; };
    const auto context = (x * mask).sum(1, true) / mask.sum(1, true);
    const auto normal = torch::layer_norm(x + context, {7}, at("norm.weight"), at("norm.bias"));
    const auto hidden = torch::linear(normal, at("up.weight"), at("up.bias")).tanh();
    x = x + torch::matmul(hidden, at("down.weight")) + at("shift") + at("offset");
  }
  x = x * (1 - 0.5 * places.eq(0));
  return torch::linear(x / x.detach().abs().mean(-1, true), weights["embedding.weight"]);
}

inline torch::Tensor tagger_loss(const torch::Tensor& logits, const torch::Tensor& labels) {
  return torch::cross_entropy_loss(logits.flatten(0, 1), labels.flatten());
}

// Without dropout, as in eval mode.
inline torch::Tensor noisy_forward(const PlainWeights& weights, torch::Tensor x) {
  for (const std::string block : {"0.", "1.", "2."}) {
    const auto at = [&](const char* name) { return weights[block + name]; };
    const auto product =
        torch::linear(x.to(torch::kBFloat16), at("linear.weight").to(torch::kBFloat16));
    const auto normal =
        (product - at("norm.running_mean")) / (at("norm.running_var") + 1e-5).sqrt();
    x = (normal * at("norm.weight") + at("norm.bias")).tanh();
  }
  return x;
}
