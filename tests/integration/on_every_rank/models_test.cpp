// Kinds of model that a plain all-reduce of .grad() gets wrong.

#include <torch/script.h>

#include "tests/integration/on_every_rank/twins.h"

namespace {

namespace nn = torch::nn;

torch::Tensor some_words(std::int64_t rows) {
  return (shared_randn({rows, 3}).abs() * 5).to(torch::kLong) % 20;
}

TEST(Models, StartFromRankZerosWeightsAndBuffers) {
  nn::Sequential net(nn::Linear(600, 600), nn::BatchNorm1d(4));
  net[1]->named_buffers()["running_mean"].fill_(ctx().rank() + 1);
  const auto before = net->parameters()[0].detach().clone();
  ctx().replicate(net);
  EXPECT_EQ(net->parameters()[0].device(), ctx().device());
  EXPECT_TRUE(near(net->parameters()[0], ctx().all_gather(before)[0], 0));
  EXPECT_TRUE(near(net->buffers()[0], torch::ones(4), 0));
}

TEST(Models, AreKeptAliveByTheContext) {
  auto net = std::make_shared<Mlp>();
  const std::weak_ptr<Mlp> watcher = net;
  ctx().replicate(net);
  net.reset();
  ctx().replicate(std::make_shared<Mlp>());
  ctx().step();
  EXPECT_FALSE(watcher.expired());
}

struct Tied : Layers {
  nn::Embedding words = add(nn::Embedding(nn::EmbeddingOptions(20, 4).sparse(true)));
  torch::Tensor scores = register_parameter("scores", words->weight);

  torch::Tensor forward(const torch::Tensor& x) { return torch::linear(words(x) / 8, scores); }
};

TEST(Models, TiedWeights) {
  Twins<Tied> twins;
  twins.expect_to_follow(some_words);
  const auto norm = twins.alone.scores.grad().norm().item<double>();
  EXPECT_NEAR(ctx().clip_grad_norm(twins.net.parameters(), 100), norm, 1e-6);
}

struct HalfFrozen : Mlp {
  HalfFrozen() { hidden->weight.requires_grad_(false); }
};

TEST(Models, FrozenParametersThatAreLaterSwapped) {
  Twins<HalfFrozen> twins;
  twins.expect_to_follow(five_wide);
  for (Mlp* net : {&twins.net, &twins.alone}) {
    net->hidden->weight.requires_grad_(true);
    net->out->bias.requires_grad_(false);
  }
  twins.expect_to_follow(five_wide);
}

template <torch::ScalarType Dtype>
struct Mixed : Layers {
  std::shared_ptr<Mlp> mlp = add(std::make_shared<Mlp>());
  torch::Tensor gain = register_parameter("gain", torch::randn(2, Dtype) / 2);

  torch::Tensor forward(const torch::Tensor& x) { return mlp->forward(x) * gain; }
};

TEST(Models, MixedDtypes) {
  Twins<Mixed<torch::kDouble>>().expect_to_follow(five_wide);
  Twins<Mixed<torch::kComplexFloat>>().expect_to_follow(five_wide);
  Twins<Mixed<torch::kBFloat16>>().expect_to_follow(five_wide, /*tolerance=*/1e-2);
}

struct ChannelsLast : Layers {
  nn::Conv2d conv = add(nn::Conv2d(3, 4, 3));
  nn::Conv2d pointwise = add(nn::Conv2d(4, 2, 1));

  ChannelsLast() {
    for (const auto& weight : {conv->weight, pointwise->weight}) {
      weight.set_data(weight.to(torch::MemoryFormat::ChannelsLast));
    }
  }
  torch::Tensor forward(const torch::Tensor& x) { return pointwise(conv(x)); }
};

TEST(Models, ChannelsLast) {
  Twins<ChannelsLast> twins;
  twins.expect_to_follow([](std::int64_t rows) { return shared_randn({rows, 3, 5, 5}); });
  EXPECT_FALSE(twins.net.conv->weight.is_contiguous());
  EXPECT_EQ(twins.net.conv->weight.grad().strides(), twins.net.conv->weight.strides());
}

struct Sparse : Layers {
  nn::Embedding words = add(nn::Embedding(nn::EmbeddingOptions(20, 4).sparse(true)));
  nn::Linear out = add(nn::Linear(4, 2));

  torch::Tensor forward(const torch::Tensor& x) { return out(words(x)); }
};

TEST(Models, SparseEmbeddings) {
  Twins<Sparse> twins;
  twins.expect_to_follow(some_words);
  EXPECT_TRUE(twins.net.words->weight.grad().is_sparse());

  const auto batch = some_words(9);  // On top of the last gradient, and in two parts.
  twins.replicated_backward(batch.slice(0, 0, 4), /*sync=*/false);
  twins.replicated_backward(batch.slice(0, 4));
  mean_loss(twins.alone.forward(batch)).backward();
  twins.expect_same_gradients();
}

struct SparseUnannounced : Layers {
  torch::Tensor table = register_parameter("table", torch::randn({20, 4}));

  torch::Tensor forward(const torch::Tensor& x) const {
    return torch::embedding(table, x, -1, false, /*sparse=*/true);
  }
};

struct SparseAndDense : Layers {
  std::shared_ptr<Sparse> sparse = add(std::make_shared<Sparse>());

  torch::Tensor forward(const torch::Tensor& x) {
    return sparse->forward(x) + sparse->words->weight.mean();
  }
};

TEST(Models, SparsenessThatTheModuleDoesNotShow) {
  Twins<SparseUnannounced>().expect_to_follow(some_words);
  Twins<SparseAndDense>().expect_to_follow(some_words);
}

struct Normed : Layers {
  nn::Linear hidden = add(nn::Linear(5, 3));
  nn::BatchNorm1d norm = add(nn::BatchNorm1d(3));
  torch::Tensor mask = register_buffer("mask", torch::tensor({false, true, false}));

  torch::Tensor forward(const torch::Tensor& x) { return norm(hidden(x)).masked_fill(mask, 0); }
};

TEST(Models, BatchNormUsesEachRanksSliceAndRankZerosStatistics) {
  Twins<Normed> twins;
  const int ranks = ctx().world_size();
  const auto batch = five_wide(std::int64_t{6} * ranks);
  twins.replicated_backward(batch);
  for (const auto& slice : batch.chunk(ranks)) {
    (mean_loss(twins.alone.forward(slice)) / ranks).backward();
    if (slice.data_ptr() == batch.data_ptr()) {
      EXPECT_TRUE(near(twins.net.norm->running_var, twins.alone.norm->running_var));
    }
  }
  twins.expect_same_gradients();
  EXPECT_TRUE(same_bits_on_all_ranks(twins.net.norm->running_mean));
}

TEST(Models, BufferSyncSparesGraphsThatHaveYetToRun) {
  Twins<Normed> twins;
  const auto first = mean_loss(twins.net.forward(torch::randn({4, 5}).to(ctx().device())));
  const auto second = mean_loss(twins.net.forward(torch::randn({4, 5}).to(ctx().device())));
  ctx().backward(first);
  ctx().backward(second);
  EXPECT_TRUE(same_bits_on_all_ranks(twins.net.norm->running_mean));
}

TEST(Models, LocalBuffersStayLocal) {
  Twins<Normed> twins({.buffers = ddplaunch::Buffers::kLocal});
  const auto batch = five_wide(std::int64_t{6} * ctx().world_size());
  twins.replicated_backward(batch);
  twins.alone.forward(own_rows(batch));
  EXPECT_TRUE(near(twins.net.norm->running_mean, twins.alone.norm->running_mean));
}

TEST(Models, TorchScript) {
  torch::jit::Module script("Scripted");
  script.register_parameter("weight", torch::randn({2, 5}).div(3).requires_grad_(),
                            /*is_buffer=*/false);
  script.register_buffer("seen", torch::zeros(1));
  script.define(R"(
    def forward(self, x):
        self.seen = self.seen + x.sum()
        return torch.tanh(x @ self.weight.t())
  )");
  ctx().replicate(script);
  const auto weight = script.attr("weight").toTensor();
  const auto alone = weight.detach().clone().requires_grad_();
  for (int step = 0; step < 3; ++step) {  // TorchScript optimizes its graph as it goes.
    const auto batch = five_wide(7);
    const auto rows = own_rows(batch);
    ctx().backward(mean_loss(script.forward({rows}).toTensor()), {.weight = rows.size(0)});
    mean_loss(batch.matmul(alone.t()).tanh()).backward();
    EXPECT_TRUE(near(weight.grad(), alone.grad()));
    EXPECT_TRUE(same_bits_on_all_ranks(script.attr("seen").toTensor()));
  }
}

}  // namespace
