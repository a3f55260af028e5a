#pragma once

#include <ddplaunch/ddplaunch.h>
#include <torch/torch.h>

// A small language model, with parallel layers or with ordinary ones. No size divides by 2, 3 or 4.

struct ParallelNetOptions {
  bool is_parallel = false;
  bool is_sharded = false;
  bool recomputes = false;
  double dropout = 0;
};

class ParallelBlockImpl : public torch::nn::Module {
 public:
  static constexpr std::int64_t kHeadWidth = 2;
  static constexpr std::int64_t kWidth = 5 * kHeadWidth;

  ParallelBlockImpl(ddplaunch::Context& ctx, const ParallelNetOptions& options)
      : ctx_(ctx), options_(options) {}

  torch::Tensor forward(const torch::Tensor& x) {
    if (!options_.recomputes) return compute(x);
    return ddplaunch::recompute([this](const torch::Tensor& input) { return compute(input); }, x);
  }

 private:
  template <class Parallel>
  torch::nn::AnyModule add(const char* name, std::int64_t inputs, std::int64_t outputs,
                           const ddplaunch::ParallelLinearOptions& division = {}) {
    const torch::nn::Linear layer(inputs, outputs);
    if (!options_.is_parallel) return torch::nn::AnyModule(register_module(name, layer));
    return torch::nn::AnyModule(register_module(name, Parallel(ctx_, layer, division)));
  }

  torch::Tensor compute(torch::Tensor x) {
    const auto fused = qkv_.forward(norm_(x));
    const auto parts =
        fused.unflatten(2, {fused.size(2) / kHeadWidth, kHeadWidth}).transpose(1, 2).chunk(3, 1);
    const auto attention = (parts[0] * gain_).matmul(parts[1].transpose(2, 3)).softmax(3);
    x = x + out_.forward(attention.matmul(parts[2]).transpose(1, 2).flatten(2));
    auto hidden = up_.forward(x).tanh();
    if (options_.dropout > 0) {
      const auto fork = ctx_.fork_rng();
      hidden = torch::dropout(hidden, options_.dropout, is_training());
    }
    return x + torch::dropout(down_.forward(hidden), options_.dropout, is_training());
  }

  using Column = ddplaunch::ColumnParallelLinear;
  using Row = ddplaunch::RowParallelLinear;

  ddplaunch::Context& ctx_;
  ParallelNetOptions options_;
  torch::nn::LayerNorm norm_ = register_module("norm", torch::nn::LayerNorm(std::vector{kWidth}));
  // Every rank has all of it, but uses it only on its own heads.
  torch::Tensor gain_ = register_parameter("gain", torch::rand({kHeadWidth}));
  torch::nn::AnyModule qkv_ = add<Column>("qkv", kWidth, 3 * kWidth, {kHeadWidth, /*fused=*/3});
  torch::nn::AnyModule out_ = add<Row>("out", kWidth, kWidth, {kHeadWidth});
  torch::nn::AnyModule up_ = add<Column>("up", kWidth, 13);
  torch::nn::AnyModule down_ = add<Row>("down", 13, kWidth);
};
TORCH_MODULE(ParallelBlock);

class ParallelNet : public torch::nn::Module {
 public:
  static constexpr std::int64_t kTokens = 11;

  ParallelNet(ddplaunch::Context& ctx, const ParallelNetOptions& options) : ctx_(ctx) {
    if (options.is_parallel) {
      parallel_ = register_module("tokens", ddplaunch::ParallelEmbedding(ctx, plain_));
    } else {
      register_module("tokens", plain_);
    }
    register_module("blocks", blocks_);
    for (int number = 0; number < 2; ++number) {
      const ParallelBlock block(ctx, options);
      options.is_sharded ? blocks_->push_back(ddplaunch::Sharded(ctx, block))
                         : blocks_->push_back(block);
    }
  }

  // Both are [samples, length].
  torch::Tensor loss(const torch::Tensor& tokens, const torch::Tensor& next) {
    const auto hidden =
        blocks_->forward(parallel_ ? parallel_(tokens) : plain_(tokens)).flatten(0, 1);
    if (!parallel_) {
      return torch::cross_entropy_loss(torch::linear(hidden, plain_->weight), next.flatten());
    }
    return ddplaunch::parallel_cross_entropy(ctx_, parallel_->logits(hidden), next.flatten(),
                                             kTokens);
  }

 private:
  ddplaunch::Context& ctx_;
  torch::nn::Embedding plain_{
      torch::nn::EmbeddingOptions(kTokens, ParallelBlockImpl::kWidth).padding_idx(-4)};
  ddplaunch::ParallelEmbedding parallel_ = nullptr;
  torch::nn::Sequential blocks_;
};
