#pragma once

#include <ddplaunch/ddplaunch.h>
#include <torch/torch.h>

#include <cstdint>

struct GptShape {
  std::int64_t alphabet = 0;
  std::int64_t context = 64;
  std::int64_t width = 96;
  std::int64_t heads = 4;
  std::int64_t layers = 2;
  bool is_sharded = false;
  bool recomputes = false;
};

// Causal self-attention and a feed-forward layer, each after a norm and added to its input.
struct BlockImpl : torch::nn::Module {
  explicit BlockImpl(const GptShape& shape)
      : heads(shape.heads),
        recomputes(shape.recomputes),
        attention_norm(
            register_module("attention_norm", torch::nn::LayerNorm(std::vector{shape.width}))),
        project(register_module("project", torch::nn::Linear(shape.width, 3 * shape.width))),
        merge(register_module("merge", torch::nn::Linear(shape.width, shape.width))),
        feed_forward(register_module(
            "feed_forward", torch::nn::Sequential(
                                torch::nn::LayerNorm(std::vector{shape.width}),
                                torch::nn::Linear(shape.width, 4 * shape.width), torch::nn::GELU(),
                                torch::nn::Linear(4 * shape.width, shape.width)))) {}

  torch::Tensor forward(const torch::Tensor& x) {
    if (!recomputes) return compute(x);
    return ddplaunch::recompute([this](const torch::Tensor& input) { return compute(input); }, x);
  }

  torch::Tensor compute(torch::Tensor x) {
    const auto parts = project(attention_norm(x))
                           .unflatten(2, {3 * heads, x.size(2) / heads})
                           .transpose(1, 2)
                           .chunk(3, 1);
    const auto attended = torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0,
                                                              /*is_causal=*/true);
    x = x + merge(attended.transpose(1, 2).flatten(2));
    return x + feed_forward->forward(x);
  }

  std::int64_t heads;
  bool recomputes;
  torch::nn::LayerNorm attention_norm;
  torch::nn::Linear project;
  torch::nn::Linear merge;
  torch::nn::Sequential feed_forward;
};
TORCH_MODULE(Block);

// From tokens [batch, length] to scores for each next token [batch, length, alphabet].
struct GptImpl : torch::nn::Module {
  GptImpl(ddplaunch::Context& ctx, const GptShape& shape)
      : characters(
            register_parameter("characters", 0.05 * torch::randn({shape.alphabet, shape.width}))),
        positions(
            register_parameter("positions", 0.05 * torch::randn({shape.context, shape.width}))),
        blocks(register_module("blocks", torch::nn::Sequential())) {
    for (std::int64_t layer = 0; layer < shape.layers; ++layer) {
      const Block block(shape);
      if (shape.is_sharded) {
        blocks->push_back(ddplaunch::Sharded(ctx, block));  // It frees the other ranks' shards.
      } else {
        blocks->push_back(block);
      }
    }
    blocks->push_back(torch::nn::LayerNorm(std::vector{shape.width}));
  }

  torch::Tensor forward(const torch::Tensor& tokens) {
    const auto x = torch::embedding(characters, tokens) + positions.narrow(0, 0, tokens.size(1));
    return torch::linear(blocks->forward(x), characters);  // The output shares the input's weights.
  }

  torch::Tensor characters;
  torch::Tensor positions;
  torch::nn::Sequential blocks;
};
TORCH_MODULE(Gpt);
