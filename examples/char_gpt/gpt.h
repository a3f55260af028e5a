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

// Causal self-attention and a feed-forward layer, each after a norm and added to its input. If the
// mesh has a tensor axis, a rank has only some heads and hidden features. Otherwise the parallel
// layers are ordinary ones.
struct BlockImpl : torch::nn::Module {
  BlockImpl(ddplaunch::Context& ctx, const GptShape& shape)
      : head_width(shape.width / shape.heads), recomputes(shape.recomputes) {
    using ddplaunch::ColumnParallelLinear;
    using ddplaunch::RowParallelLinear;
    using torch::nn::Linear;
    const std::int64_t width = shape.width;
    attention_norm = register_module("attention_norm", torch::nn::LayerNorm(std::vector{width}));
    project =
        register_module("project", ColumnParallelLinear(ctx, Linear(width, 3 * width),
                                                        {.multiple_of = head_width, .fused = 3}));
    merge = register_module(
        "merge", RowParallelLinear(ctx, Linear(width, width), {.multiple_of = head_width}));
    feed_forward = register_module("feed_forward", torch::nn::Sequential());
    feed_forward->push_back(torch::nn::LayerNorm(std::vector{width}));
    feed_forward->push_back(ColumnParallelLinear(ctx, Linear(width, 4 * width)));
    feed_forward->push_back(torch::nn::GELU());
    feed_forward->push_back(RowParallelLinear(ctx, Linear(4 * width, width)));
  }

  torch::Tensor forward(const torch::Tensor& x) {
    if (!recomputes) return compute(x);
    return ddplaunch::recompute([this](const torch::Tensor& input) { return compute(input); }, x);
  }

  torch::Tensor compute(torch::Tensor x) {
    const auto fused = project(attention_norm(x));
    const auto parts =
        fused.unflatten(2, {fused.size(2) / head_width, head_width}).transpose(1, 2).chunk(3, 1);
    const auto attended = torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0,
                                                              /*is_causal=*/true);
    x = x + merge(attended.transpose(1, 2).flatten(2));
    return x + feed_forward->forward(x);
  }

  std::int64_t head_width;
  bool recomputes;
  torch::nn::LayerNorm attention_norm = nullptr;
  ddplaunch::ColumnParallelLinear project = nullptr;
  ddplaunch::RowParallelLinear merge = nullptr;
  torch::nn::Sequential feed_forward = nullptr;
};
TORCH_MODULE(Block);

// From tokens [batch, length] to this rank's part of the scores [batch, length, alphabet].
struct GptImpl : torch::nn::Module {
  GptImpl(ddplaunch::Context& ctx, const GptShape& shape)
      : characters(register_module(
            "characters",
            ddplaunch::ParallelEmbedding(
                ctx, torch::nn::Embedding::from_pretrained(
                         0.05 * torch::randn({shape.alphabet, shape.width}),
                         torch::nn::EmbeddingFromPretrainedOptions().freeze(false))))),
        positions(
            register_parameter("positions", 0.05 * torch::randn({shape.context, shape.width}))),
        blocks(register_module("blocks", torch::nn::Sequential())) {
    for (std::int64_t layer = 0; layer < shape.layers; ++layer) {
      const Block block(ctx, shape);
      if (shape.is_sharded) {
        blocks->push_back(ddplaunch::Sharded(ctx, block));  // It frees the other ranks' shards.
      } else {
        blocks->push_back(block);
      }
    }
    blocks->push_back(torch::nn::LayerNorm(std::vector{shape.width}));
  }

  torch::Tensor forward(const torch::Tensor& tokens) {
    const auto x = characters(tokens) + positions.narrow(0, 0, tokens.size(1));
    return characters->logits(blocks->forward(x));  // The output shares the input's weights.
  }

  ddplaunch::ParallelEmbedding characters;
  torch::Tensor positions;
  torch::nn::Sequential blocks;
};
TORCH_MODULE(Gpt);
