#pragma once

#include <ddplaunch/ddplaunch.h>
#include <torch/torch.h>

#include <cstdint>

// GPT-2 with LoRA adapters. Its parameters have the names that transformers and peft give them.

// The fields of config.json.
struct Gpt2Config {
  std::int64_t vocab_size;
  std::int64_t n_positions;
  std::int64_t n_embd;
  std::int64_t n_head;
  std::int64_t n_layer;
  double layer_norm_epsilon;
  double embd_pdrop;
  double attn_pdrop;
  double resid_pdrop;
};

struct LoraConfig {
  std::int64_t rank = 8;
  std::int64_t alpha = 16;
};

// A linear layer whose weight is [inputs, outputs], as GPT-2's files have it.
struct Conv1DImpl : torch::nn::Module {
  Conv1DImpl(std::int64_t inputs, std::int64_t outputs)
      : weight(register_parameter("weight", torch::zeros({inputs, outputs}))),
        bias(register_parameter("bias", torch::zeros({outputs}))) {}

  virtual torch::Tensor forward(const torch::Tensor& x) {
    return torch::linear(x, weight.t(), bias);
  }

  torch::Tensor weight;
  torch::Tensor bias;
};
TORCH_MODULE(Conv1D);

// Adds a product of two thin matrices. One of them starts as zeros, so at first nothing changes.
struct LoraConv1DImpl final : Conv1DImpl {
  LoraConv1DImpl(std::int64_t inputs, std::int64_t outputs, const LoraConfig& lora)
      : Conv1DImpl(inputs, outputs),
        down(register_module(
            "lora_A", torch::nn::Linear(torch::nn::LinearOptions(inputs, lora.rank).bias(false)))),
        up(register_module(
            "lora_B", torch::nn::Linear(torch::nn::LinearOptions(lora.rank, outputs).bias(false)))),
        scale(static_cast<double>(lora.alpha) / static_cast<double>(lora.rank)) {
    torch::nn::init::zeros_(up->weight);
  }

  torch::Tensor forward(const torch::Tensor& x) override {
    return Conv1DImpl::forward(x) + up(down(x)) * scale;
  }

  torch::nn::Linear down;
  torch::nn::Linear up;
  double scale;
};
TORCH_MODULE(LoraConv1D);

inline torch::nn::LayerNorm layer_norm_for(const Gpt2Config& config) {
  return torch::nn::LayerNorm(
      torch::nn::LayerNormOptions({config.n_embd}).eps(config.layer_norm_epsilon));
}

struct Gpt2BlockImpl : torch::nn::Module {
  Gpt2BlockImpl(const Gpt2Config& its_config, const LoraConfig& lora)
      : config(its_config),
        ln_1(register_module("ln_1", layer_norm_for(config))),
        ln_2(register_module("ln_2", layer_norm_for(config))) {
    const std::int64_t width = config.n_embd;
    const auto attn = register_module("attn", std::make_shared<Module>());
    attn_in = attn->register_module("c_attn", LoraConv1D(width, 3 * width, lora));
    attn_out = attn->register_module("c_proj", Conv1D(width, width));
    const auto mlp = register_module("mlp", std::make_shared<Module>());
    mlp_in = mlp->register_module("c_fc", Conv1D(width, 4 * width));
    mlp_out = mlp->register_module("c_proj", Conv1D(4 * width, width));
  }

  torch::Tensor forward(torch::Tensor x) {
    const auto query_key_value =
        attn_in(ln_1(x)).unflatten(2, {3, config.n_head, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const auto heads = torch::scaled_dot_product_attention(
        query_key_value[0], query_key_value[1], query_key_value[2], {},
        is_training() ? config.attn_pdrop : 0, /*is_causal=*/true);
    x = x + dropout(attn_out(heads.transpose(1, 2).flatten(2)));
    return x + dropout(mlp_out(torch::gelu(mlp_in(ln_2(x)), "tanh")));
  }

  torch::Tensor dropout(const torch::Tensor& x) const {
    return torch::dropout(x, config.resid_pdrop, is_training());
  }

  Gpt2Config config;
  torch::nn::LayerNorm ln_1;
  torch::nn::LayerNorm ln_2;
  LoraConv1D attn_in = nullptr;
  Conv1D attn_out = nullptr;
  Conv1D mlp_in = nullptr;
  Conv1D mlp_out = nullptr;
};
TORCH_MODULE(Gpt2Block);

// From tokens [batch, length] to logits [batch, length, vocab_size].
struct Gpt2Impl : torch::nn::Module {
  Gpt2Impl(ddplaunch::Context& ctx, const Gpt2Config& config, const LoraConfig& lora, bool shards)
      : wte(register_module("wte", torch::nn::Embedding(config.vocab_size, config.n_embd))),
        wpe(register_module("wpe", torch::nn::Embedding(config.n_positions, config.n_embd))),
        dropout(register_module("drop", torch::nn::Dropout(config.embd_pdrop))),
        blocks(register_module("h", torch::nn::Sequential())),
        ln_f(register_module("ln_f", layer_norm_for(config))) {
    for (std::int64_t layer = 0; layer < config.n_layer; ++layer) {
      const Gpt2Block block(config, lora);
      shards ? blocks->push_back(ddplaunch::Sharded(ctx, block)) : blocks->push_back(block);
    }
  }

  torch::Tensor forward(const torch::Tensor& tokens) {
    const auto x = dropout(wte(tokens) + wpe->weight.narrow(0, 0, tokens.size(1)));
    return torch::linear(ln_f(blocks->forward(x)), wte->weight);
  }

  torch::nn::Embedding wte;
  torch::nn::Embedding wpe;
  torch::nn::Dropout dropout;
  torch::nn::Sequential blocks;
  torch::nn::LayerNorm ln_f;
};
TORCH_MODULE(Gpt2);
