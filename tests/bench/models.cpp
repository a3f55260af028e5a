#include "tests/bench/models.h"

#include <array>

namespace {

namespace nn = torch::nn;

// With a context, the layer is tensor-parallel.
template <class Parallel>
nn::AnyModule linear_layer(ddplaunch::Context* ctx, std::int64_t inputs, std::int64_t outputs,
                           const ddplaunch::ParallelLinearOptions& options = {}) {
  const nn::Linear layer(inputs, outputs);
  return ctx != nullptr ? nn::AnyModule(Parallel(*ctx, layer, options)) : nn::AnyModule(layer);
}
constexpr auto kColumns = linear_layer<ddplaunch::ColumnParallelLinear>;
constexpr auto kRows = linear_layer<ddplaunch::RowParallelLinear>;

struct BlockImpl : nn::Module {
  BlockImpl(std::int64_t width, std::int64_t heads, ddplaunch::Context* parallel = nullptr)
      : head_width(width / heads),
        norm1(register_module("norm1", nn::LayerNorm(std::vector{width}))),
        qkv(add("qkv", kColumns(parallel, width, 3 * width, {head_width, /*fused=*/3}))),
        out(add("out", kRows(parallel, width, width, {head_width}))),
        norm2(register_module("norm2", nn::LayerNorm(std::vector{width}))),
        up(add("up", kColumns(parallel, width, 4 * width, {}))),
        down(add("down", kRows(parallel, 4 * width, width, {}))) {}

  nn::AnyModule add(const char* name, nn::AnyModule layer) {
    register_module(name, layer.ptr());
    return layer;
  }

  torch::Tensor forward(torch::Tensor x) {
    const auto parts = qkv.forward(norm1(x))
                           .view({x.size(0), x.size(1), 3, -1, head_width})
                           .permute({2, 0, 3, 1, 4})
                           .unbind(0);
    const auto mixed = torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0,
                                                           /*is_causal=*/true);
    x = x + out.forward(mixed.transpose(1, 2).flatten(2));
    return x + down.forward(torch::gelu(up.forward(norm2(x))));
  }

  std::int64_t head_width;
  nn::LayerNorm norm1;
  nn::AnyModule qkv;
  nn::AnyModule out;
  nn::LayerNorm norm2;
  nn::AnyModule up;
  nn::AnyModule down;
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

// The output layer shares the token embedding's weights.
struct GptImpl : nn::Module {
  GptImpl(std::int64_t vocabulary, std::int64_t length, std::int64_t width)
      : tokens(register_parameter("tokens", 0.02 * torch::randn({vocabulary, width}))),
        positions(register_parameter("positions", 0.02 * torch::randn({length, width}))),
        body(register_module("body", nn::Sequential())) {}

  torch::Tensor forward(const torch::Tensor& x) {
    const auto hidden = body->forward(torch::embedding(tokens, x) + positions);
    return torch::linear(hidden.flatten(0, 1), tokens);
  }

  torch::Tensor tokens;
  torch::Tensor positions;
  nn::Sequential body;
};
TORCH_MODULE(Gpt);

nn::Sequential make_gpt2(const WorkloadOptions& options) {
  const Workload workload = describe_workload("gpt2", options.full_size);
  const auto [width, layers] = options.full_size ? std::array{768, 12} : std::array{256, 4};
  Gpt gpt(workload.classes, workload.input_shape[1], width);
  for (int layer = 0; layer < layers; ++layer) {
    add_layer(gpt->body, options.sharding, Block(width, width / 64));
  }
  gpt->body->push_back(nn::LayerNorm(std::vector<std::int64_t>{width}));
  return nn::Sequential(gpt);
}

nn::Sequential conv_and_norm(std::int64_t inputs, std::int64_t outputs, std::int64_t size,
                             std::int64_t stride = 1) {
  const nn::Conv2d conv(
      nn::Conv2dOptions(inputs, outputs, size).stride(stride).padding(size / 2).bias(false));
  conv->weight.set_data(conv->weight.to(at::MemoryFormat::ChannelsLast));
  return nn::Sequential(conv, nn::BatchNorm2d(outputs));
}

// ResNet's block, with the stride in its 3x3 convolution.
struct BottleneckImpl : nn::Module {
  BottleneckImpl(std::int64_t inputs, std::int64_t width, std::int64_t stride)
      : narrow(register_module("narrow", conv_and_norm(inputs, width, 1))),
        middle(register_module("middle", conv_and_norm(width, width, 3, stride))),
        widen(register_module("widen", conv_and_norm(width, 4 * width, 1))) {
    if (inputs == 4 * width) return;
    shortcut = register_module("shortcut", conv_and_norm(inputs, 4 * width, 1, stride));
  }

  torch::Tensor forward(const torch::Tensor& x) {
    const auto y = widen->forward(middle->forward(narrow->forward(x).relu_()).relu_());
    return y.add_(shortcut ? shortcut->forward(x) : x).relu_();
  }

  nn::Sequential narrow;
  nn::Sequential middle;
  nn::Sequential widen;
  nn::Sequential shortcut{nullptr};
};
TORCH_MODULE(Bottleneck);

nn::Sequential make_resnet50(const WorkloadOptions& options) {
  const bool full = options.full_size;
  std::int64_t width = full ? 64 : 32;
  nn::Sequential model = conv_and_norm(3, width, 7, 2);
  model->push_back(nn::ReLU(nn::ReLUOptions(/*inplace=*/true)));
  model->push_back(nn::MaxPool2d(nn::MaxPool2dOptions(3).stride(2).padding(1)));
  std::int64_t inputs = width;
  std::int64_t first_stride = 1;
  for (const int depth : full ? std::array{3, 4, 6, 3} : std::array{1, 1, 1, 1}) {
    for (int block = 0; block < depth; ++block) {
      add_layer(model, options.sharding, Bottleneck(inputs, width, block == 0 ? first_stride : 1));
      inputs = 4 * width;
    }
    width *= 2;
    first_stride = 2;
  }
  model->push_back(nn::AdaptiveAvgPool2d(1));
  model->push_back(nn::Flatten());
  add_dense_layers(model, options.sharding, {inputs, 1000});
  return model;
}

nn::Sequential make_model(const std::string& name, const WorkloadOptions& options) {
  if (name == "gpt2") return make_gpt2(options);
  if (name == "resnet50") return make_resnet50(options);
  const int times = options.times;
  ddplaunch::Context* const sharding = options.sharding;
  nn::Sequential model;
  if (name == "mlp") {
    add_dense_layers(model, sharding, {784, 256, 128, 10});
    return model;
  }
  if (name == "wide" && options.tensor_parallel != nullptr) {
    for (int layer = 0; layer < 6 * times; ++layer) {
      model->push_back(
          (layer % 2 == 0 ? kColumns : kRows)(options.tensor_parallel, 2048, 2048, {}));
      model->push_back(nn::ReLU());
    }
    add_dense_layers(model, sharding, {2048, 10});
    return model;
  }
  if (name == "wide") {
    std::vector<std::int64_t> widths(6 * times + 1, 2048);
    widths.push_back(10);
    add_dense_layers(model, sharding, widths);
    return model;
  }
  if (name == "conv") {
    for (const auto& [inputs, outputs] : {std::pair(1, 32), std::pair(32, 64)}) {
      model->push_back(nn::Conv2d(nn::Conv2dOptions(inputs, outputs, 3).padding(1)));
      model->push_back(nn::ReLU());
      model->push_back(nn::MaxPool2d(2));
    }
    model->push_back(nn::Flatten());
    add_dense_layers(model, sharding, {3136, 128, 10});
    return model;
  }
  for (int block = 0; block < 6 * times; ++block) {
    add_layer(model, sharding, Block(256, 4, options.tensor_parallel));
  }
  model->push_back(nn::Flatten());
  add_dense_layers(model, sharding, {std::int64_t{32} * 256, 10});
  return model;
}

}  // namespace

torch::data::Example<> Workload::draw_batch() const {
  if (reads_tokens) {
    const auto tokens = torch::randint(classes, input_shape, torch::kLong);
    return {tokens, torch::randint(classes, input_shape, torch::kLong).flatten()};
  }
  const auto samples = torch::randn(input_shape);
  return {mixed_precision ? samples.to(at::MemoryFormat::ChannelsLast) : samples,
          torch::randint(classes, {input_shape[0]}, torch::kLong)};
}

Workload describe_workload(const std::string& name, bool full_size) {
  if (name == "gpt2") {
    return {.input_shape = {full_size ? 8 : 2, full_size ? 1024 : 128},
            .steps = full_size ? 30 : 10,
            .classes = full_size ? 50304 : 4096,
            .micro_batches = full_size ? 4 : 2,
            .reads_tokens = true,
            .mixed_precision = true};
  }
  if (name == "resnet50") {
    const std::int64_t pixels = full_size ? 224 : 96;
    return {.input_shape = {full_size ? 128 : 8, 3, pixels, pixels},
            .steps = full_size ? 30 : 10,
            .classes = 1000,
            .micro_batches = 2,
            .mixed_precision = true};
  }
  if (name == "mlp") return {.input_shape = {64, 784}, .steps = 500};
  if (name == "wide") return {.input_shape = {32, 2048}, .steps = 15};
  if (name == "conv") return {.input_shape = {64, 1, 28, 28}, .steps = 40};
  return {.input_shape = {4, 32, 256}, .steps = 30};
}

Workload make_workload(const std::string& name, const WorkloadOptions& options) {
  Workload workload = describe_workload(name, options.full_size);
  workload.model = make_model(name, options);
  return workload;
}
