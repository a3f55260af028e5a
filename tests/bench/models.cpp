#include "tests/bench/models.h"

namespace {

namespace nn = torch::nn;

struct BlockImpl : nn::Module {
  BlockImpl(std::int64_t width, std::int64_t head_count)
      : heads(head_count),
        norm1(register_module("norm1", nn::LayerNorm(std::vector{width}))),
        qkv(register_module("qkv", nn::Linear(width, 3 * width))),
        out(register_module("out", nn::Linear(width, width))),
        norm2(register_module("norm2", nn::LayerNorm(std::vector{width}))),
        up(register_module("up", nn::Linear(width, 4 * width))),
        down(register_module("down", nn::Linear(4 * width, width))) {}

  torch::Tensor forward(torch::Tensor x) {
    const auto parts =
        qkv(norm1(x)).view({x.size(0), x.size(1), 3, heads, -1}).permute({2, 0, 3, 1, 4}).unbind(0);
    const auto mixed = torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0,
                                                           /*is_causal=*/true);
    x = x + out(mixed.transpose(1, 2).reshape(x.sizes()));
    return x + down(torch::gelu(up(norm2(x))));
  }

  std::int64_t heads;
  nn::LayerNorm norm1;
  nn::Linear qkv;
  nn::Linear out;
  nn::LayerNorm norm2;
  nn::Linear up;
  nn::Linear down;
};
TORCH_MODULE(Block);

template <class Layer>
void add_layer(nn::Sequential& model, ddplaunch::Context* sharding, const Layer& layer) {
  if (sharding != nullptr) {
    model->push_back(ddplaunch::Sharded(*sharding, layer));
  } else {
    model->push_back(layer);
  }
}

// Layers are added one statement at a time: C++ may evaluate a call's arguments in any order, and
// each layer draws its weights as it is made.
void add_dense_layers(nn::Sequential& model, ddplaunch::Context* sharding,
                      const std::vector<std::int64_t>& widths) {
  for (std::size_t layer = 1; layer < widths.size(); ++layer) {
    if (layer > 1) model->push_back(nn::ReLU());
    add_layer(model, sharding, nn::Linear(widths[layer - 1], widths[layer]));
  }
}

}  // namespace

Workload make_workload(const std::string& name, int times, ddplaunch::Context* sharding) {
  nn::Sequential model;
  if (name == "mlp") {
    add_dense_layers(model, sharding, {784, 256, 128, 10});
    return {model, {64, 784}, 500};
  }
  if (name == "wide") {
    std::vector<std::int64_t> widths(6 * times + 1, 2048);
    widths.push_back(10);
    add_dense_layers(model, sharding, widths);
    return {model, {32, 2048}, 15};
  }
  if (name == "conv") {
    for (const auto& [inputs, outputs] : {std::pair(1, 32), std::pair(32, 64)}) {
      model->push_back(nn::Conv2d(nn::Conv2dOptions(inputs, outputs, 3).padding(1)));
      model->push_back(nn::ReLU());
      model->push_back(nn::MaxPool2d(2));
    }
    model->push_back(nn::Flatten());
    add_dense_layers(model, sharding, {3136, 128, 10});
    return {model, {64, 1, 28, 28}, 40};
  }
  for (int block = 0; block < 6 * times; ++block) add_layer(model, sharding, Block(256, 4));
  model->push_back(nn::Flatten());
  add_dense_layers(model, sharding, {std::int64_t{32} * 256, 10});
  return {model, {4, 32, 256}, 30};
}
