// Tensor-parallel layers beside one process, on whichever mesh the job has.

#include <fstream>

#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/integration/on_every_rank/shared_dir.h"
#include "tests/integration/parallel_net.h"
#include "tests/support/error_from.h"
#include "tests/support/numbered_shards.h"

namespace {

using ddplaunch::ColumnParallelLinear;
using ddplaunch::RowParallelLinear;
using testing::HasSubstr;

// The ranks build different weights, and rank 0's are those of the process that is alone.
std::shared_ptr<ParallelNet> seeded_net(const ParallelNetOptions& options, torch::Dtype dtype) {
  torch::manual_seed(options.is_parallel ? ctx().rank() : 0);
  auto net = std::make_shared<ParallelNet>(ctx(), options);
  ctx().seed(1);
  net->to(ctx().device(), dtype);
  return net;
}

struct ParallelTwins {
  explicit ParallelTwins(Mode mode, ddplaunch::ReplicaOptions options = {}, bool recomputes = false,
                         torch::Dtype its_dtype = torch::kDouble)
      : dtype(its_dtype), net(seeded_net({true, shards(mode), recomputes}, dtype)) {
    options.split = split_for(mode);
    options.bucket_bytes = 600;  // So that buckets start between the layers' own collectives.
    ctx().replicate(net, options);
  }

  static torch::Tensor batch(std::int64_t rows) {
    return torch::randint(ParallelNet::kTokens, {rows, 2, 3}, ctx().shared_generator())
        .to(ctx().device(), torch::kLong);
  }
  static torch::Tensor loss_of(ParallelNet& any, const torch::Tensor& rows) {
    return any.loss(rows.select(1, 0), rows.select(1, 1));
  }

  // One accumulation of batches with these numbers of samples.
  void backward(const std::vector<std::int64_t>& sizes) {
    std::vector<torch::Tensor> all;
    for (const std::int64_t size : sizes) {
      const auto rows = ctx().scatter(all.emplace_back(batch(size)));
      ctx().backward(loss_of(*net, rows),
                     {.weight = rows.size(0), .sync = all.size() == sizes.size()});
    }
    loss_of(*alone, torch::cat(all)).backward();
  }

  void step(double tolerance = 1e-10) {
    const double norm = torch::nn::utils::clip_grad_norm_(alone->parameters(), 0.5);
    EXPECT_NEAR(ctx().clip_grad_norm(net->parameters(), 1e9), norm, tolerance);
    EXPECT_NEAR(ctx().clip_grad_norm_on_device(net->parameters(), 1e9).item<double>(), norm, 1e-4);
    ctx().clip_grad_norm(net->parameters(), 0.5);
    own.step();
    stock.step();
    ctx().step();
  }

  // With even, uneven and empty slices, accumulation, and gradients that are kept.
  void train() {
    for (const std::vector<std::int64_t>& sizes : {std::vector{12L}, {7, 1, 3}, {1}}) {
      own.zero_grad(/*set_to_none=*/sizes.size() > 1);
      stock.zero_grad();
      backward(sizes);
      if (sizes[0] == 1) backward({5, 2});
      step();
    }
  }

  void expect_same_weights(double tolerance = 1e-10) const {
    const SharedDir dir;
    ddplaunch::export_weights(net, dir.path() / "net.safetensors");
    const auto plain = seeded_net({}, dtype);
    ddplaunch::load_weights(plain, dir.path() / "net.safetensors");
    const auto expected = alone->named_parameters();
    for (const auto& found : plain->named_parameters()) {
      EXPECT_TRUE(near(*found, expected[found.key()], tolerance)) << found.key();
    }
  }

  torch::Dtype dtype;
  std::shared_ptr<ParallelNet> net;
  std::shared_ptr<ParallelNet> alone = seeded_net({}, dtype);
  torch::optim::SGDOptions settings = torch::optim::SGDOptions(0.3).momentum(0.9);
  ddplaunch::SGD own{net->parameters(), settings};
  torch::optim::SGD stock{alone->parameters(), settings};
};

class TensorParallelIn : public testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(, TensorParallelIn, every_mode(), name_of_mode);

TEST_P(TensorParallelIn, TrainsAsOneProcess) {
  ParallelTwins twins(GetParam());
  twins.train();
  twins.expect_same_weights();
}

TEST_P(TensorParallelIn, SoItDoesWithRecomputationAndAStaticGraph) {
  ParallelTwins twins(GetParam(), {.static_graph = true}, /*recomputes=*/true);
  twins.train();
  twins.expect_same_weights();
}

TEST_P(TensorParallelIn, ExportsTheFileThatOneProcessWrites) {
  const SharedDir dir;
  const ParallelTwins twins(GetParam());
  const auto exported = [&](const auto& net, const char* name) {
    ddplaunch::export_weights(net, dir.path() / name);
    return (std::ostringstream() << std::ifstream(dir.path() / name).rdbuf()).str();
  };
  EXPECT_TRUE(exported(twins.net, "net.safetensors") == exported(twins.alone, "one.safetensors"));
}

TEST_P(TensorParallelIn, ACheckpointGoesOnWithOtherLayers) {
  const SharedDir dir;
  ParallelTwins first(GetParam());
  first.train();
  ddplaunch::AveragedWeights average(first.net);
  {
    auto checkpoints = ctx().checkpoints(dir.path());
    checkpoints.track("net", first.net).track("optimizer", first.own).track("average", average);
    checkpoints.save();
    checkpoints.wait();
  }
  ParallelTwins next(shards(GetParam()) ? Mode::kSplit : Mode::kBoth);
  auto reading = ctx().checkpoints(dir.path(), {.read_only = true});
  reading.track("net", next.net).track("optimizer", next.own).restore();
  auto plain = ctx().checkpoints(dir.path(), {.read_only = true});
  plain.track("net", next.alone).track("optimizer", next.stock).restore();
  expect_same_parameters(*next.alone, *first.alone, 1e-10);
  next.train();
  next.expect_same_weights();

  first.alone = next.alone;
  torch::serialize::OutputArchive archive;
  next.net->save(archive);
  std::stringstream file;
  archive.save_to(file);
  torch::load(first.net, file);
  first.expect_same_weights();
}

TEST(TensorParallel, AFrozenBaseHasOneDigestInEveryLayout) {
  const SharedDir dir;
  const auto frozen_net = [](const ParallelNetOptions& options) {
    auto net = seeded_net(options, torch::kFloat);
    for (const auto& parameter : net->named_parameters()) {
      parameter->requires_grad_(parameter.key().ends_with("bias"));
    }
    ctx().replicate(net);
    return net;
  };
  const auto open = [&](const auto& net, bool read_only) {
    auto checkpoints =
        ctx().checkpoints(dir.path(), {.read_only = read_only, .trained_only = true});
    checkpoints.track("net", net);
    return checkpoints;
  };
  const auto saved = frozen_net({.is_parallel = true, .is_sharded = true});
  auto checkpoints = open(saved, false);
  checkpoints.save();
  checkpoints.wait();
  for (const bool is_parallel : {false, true}) {
    const auto net = frozen_net({.is_parallel = is_parallel});
    EXPECT_TRUE(open(net, true).restore());
    const auto on_last_rank = net->named_parameters()["blocks.1.down.weight"].slice(
        0, 0, ctx().rank() + 1 == ctx().world_size() ? 1 : 0);
    on_last_rank.neg_();
    EXPECT_THAT(error_from([&] { open(net, true).restore(); }), HasSubstr("down.weight' has the"));
    on_last_rank.neg_();  // Or the next test's drift check finds it.
  }
}

TEST(TensorParallel, FollowsInMixedPrecisionAndInACapturedStep) {
  ParallelTwins twins(Mode::kBoth, {.gather_16_bit = true}, false, torch::kFloat);
  auto scaler = ctx().loss_scaler({.initial_scale = 64});
  auto step = ctx().capture([&](const torch::Tensor& rows) {
    twins.own.zero_grad();
    const auto casts = ctx().autocast(ctx().device().is_cpu() ? torch::kBFloat16 : torch::kFloat);
    scaler.backward(ParallelTwins::loss_of(*twins.net, rows), {.weight = rows.size(0)});
    scaler.clip_and_step(twins.own, 0.05);
  });
  for (int number = 0; number < 6; ++number) {
    const auto all = ParallelTwins::batch(11);
    step(ctx().scatter(all));
    ctx().step();
    twins.stock.zero_grad();
    ParallelTwins::loss_of(*twins.alone, all).backward();
    torch::nn::utils::clip_grad_norm_(twins.alone->parameters(), 0.05);
    twins.stock.step();
  }
  twins.expect_same_weights(3e-3);
}

TEST(TensorParallel, TheCrossEntropyHasLibTorchsOptions) {
  using Options = torch::nn::CrossEntropyLossOptions;
  const auto weights = shared_randn({11}).abs().to(torch::kDouble);
  const auto targets = torch::tensor({0, 10, 3, 4, 7, 4}).to(ctx().device());
  for (const Options& options :
       {Options().ignore_index(4), Options().weight(weights).label_smoothing(0.2).ignore_index(3),
        Options().reduction(torch::kSum).weight(weights), Options().reduction(torch::kNone)}) {
    const torch::nn::Linear layer(5, 11);
    ctx().broadcast(layer->weight.detach());
    // Without smoothing, a mask may hide all of one rank's classes.
    layer->bias.detach().fill_(500).slice(0, 1, 3).fill_(options.label_smoothing() > 0 ? 0
                                                                                       : -INFINITY);
    const auto alone = std::dynamic_pointer_cast<torch::nn::LinearImpl>(layer->clone());
    alone->to(ctx().device(), torch::kDouble);
    ColumnParallelLinear column(ctx(), layer);
    column->to(torch::kDouble);
    ctx().replicate(column);
    const auto input = five_wide(6).to(torch::kDouble);
    const auto loss = ddplaunch::parallel_cross_entropy(ctx(), column(input), targets, 11, options);
    const auto expected =
        torch::nn::functional::cross_entropy(alone->forward(input), targets, options);
    EXPECT_TRUE(near(loss, expected, 1e-10));
    ctx().backward(loss.sum());
    expected.sum().backward();
    torch::optim::SGD(column->parameters(), 1).step();
    torch::optim::SGD(alone->parameters(), 1).step();
    const auto full = ddplaunch::gather_features(ctx(), column(input));
    EXPECT_TRUE(near(full.softmax(1), alone->forward(input).softmax(1), 1e-10));
  }
}

TEST(TensorParallel, GatheredFeaturesPassGradientsAndTiedLayersShareAPartition) {
  const torch::nn::Embedding table(11, 5);
  ctx().broadcast(table->weight.detach());
  const auto alone =
      table->weight.detach().to(ctx().device(), true, /*copy=*/true).requires_grad_();
  torch::nn::Linear head(torch::nn::LinearOptions(5, 11).bias(false));
  head->weight = table->weight;
  torch::nn::Sequential net;
  net->push_back(ddplaunch::ParallelEmbedding(ctx(), table));
  net->push_back(ColumnParallelLinear(ctx(), head));
  ctx().replicate(net);
  const auto tokens = torch::arange(11, ctx().device());
  const auto own = ctx().scatter(tokens);
  const auto output = [&](const torch::Tensor& input) {
    return ddplaunch::gather_features(ctx(), net->forward(input));
  };
  const auto expected = [&] { return torch::linear(torch::embedding(alone, tokens), alone); };
  ctx().backward(mean_loss(output(own).cumsum(1)), {.weight = own.size(0)});
  mean_loss(expected().cumsum(1)).backward();
  ddplaunch::SGD(net->parameters(), 0.01).step();
  torch::optim::SGD({alone}, 0.01).step();
  // The groups may evaluate different numbers of batches.
  const torch::NoGradGuard no_grad;
  for (int batch = 0; batch <= mesh().data.rank(); ++batch) {
    EXPECT_TRUE(near(output(tokens), expected(), 1e-4));
  }
}

TEST(TensorParallel, AGroupDrawsOneStreamExceptInAFork) {
  const auto distinct = [](const torch::Tensor& draws) {
    std::set<double> values;
    for (const auto& of_rank : ctx().all_gather(draws)) values.insert(of_rank.sum().item<double>());
    return values.size();
  };
  ctx().seed(5);
  std::vector<torch::Tensor> in_forks;
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(distinct(torch::rand({4}, ctx().device())), mesh().data.size());
    const auto fork = ctx().fork_rng();
    EXPECT_EQ(distinct(in_forks.emplace_back(torch::rand({4}, ctx().device()))),
              ctx().world_size());
    torch::rand({1 + mesh().tensor.rank()}, ctx().device());
  }
  EXPECT_FALSE(in_forks[0].equal(in_forks[1]));
}

TEST(TensorParallel, ARerunDrawsTheSameMasks) {
  std::vector<double> norms;
  for (const bool recomputes : {false, true}) {
    const auto net = seeded_net({true, false, recomputes, /*dropout=*/0.3}, torch::kDouble);
    ctx().replicate(net);
    const auto tokens = torch::arange(12, ctx().device()).view({2, 2, 3}) % 11;
    for (int call = 0; call < 2; ++call) ctx().backward(ParallelTwins::loss_of(*net, tokens));
    norms.push_back(ctx().clip_grad_norm(net->parameters(), 1e9));
  }
  EXPECT_NEAR(norms[0], norms[1], 1e-10);
}

TEST(TensorParallel, TheLoaderGivesAGroupOneSliceWithTheSameRandomTransforms) {
  struct Noisy : torch::data::Dataset<Noisy> {
    torch::data::Example<> get(std::size_t index) override {
      return {torch::rand({}), torch::tensor(static_cast<std::int64_t>(index))};
    }
    std::optional<std::size_t> size() const override { return 19; }
  };
  auto loader = ctx().loader(Noisy(), {.global_batch_size = 9, .shuffle = true, .workers = 2});
  std::vector<torch::Tensor> seen;
  for (const auto& batch : loader) {
    for (const auto& theirs : mesh().tensor.all_gather(batch.data)) {
      EXPECT_TRUE(near(theirs, batch.data, 0));
    }
    seen.push_back(torch::cat(mesh().data.all_gather(batch.target)).cpu());
  }
  EXPECT_TRUE(std::get<0>(torch::cat(seen).sort()).equal(torch::arange(19)));
}

TEST(TensorParallel, AStreamGivesAGroupOneSlice) {
  const NumberedShards shards{{5, 9, 7}};
  const auto as_example = [](std::int64_t number) {
    return torch::data::Example<>(torch::tensor(number), torch::tensor(number));
  };
  auto loader = ctx().loader(shards.stream(/*knows_lengths=*/false).map(as_example),
                             {.global_batch_size = 9, .shuffle = true});
  std::vector<torch::Tensor> seen;
  for (const auto& batch : loader) {
    for (const auto& theirs : mesh().tensor.all_gather(batch.data)) {
      EXPECT_TRUE(near(theirs, batch.data, 0));
    }
    seen.push_back(torch::cat(mesh().data.all_gather(batch.target)).cpu());
  }
  EXPECT_TRUE(std::get<0>(torch::cat(seen).sort()).equal(torch::tensor(shards.samples())));
}

TEST(TensorParallel, SyncBatchNormCountsEachSampleOnce) {
  const ddplaunch::SyncBatchNorm norm(ctx(), 5);
  const torch::nn::BatchNorm1d alone(5);
  alone.ptr()->to(ctx().device());
  ctx().replicate(norm);
  const auto all = shared_randn({7, 5});
  const auto own = ctx().scatter(all);
  ctx().backward(mean_loss(norm.ptr()->forward(own).exp()), {.weight = own.size(0)});
  mean_loss(alone.ptr()->forward(all).exp()).backward();
  EXPECT_TRUE(near(norm->running_var, alone->running_var, 1e-5));
  EXPECT_TRUE(near(norm->weight.grad(), alone->weight.grad(), 1e-3));
}

TEST(TensorParallel, RefusesWhatCannotWork) {
  using torch::nn::Linear;
  EXPECT_THAT(error_from([] { ColumnParallelLinear(ctx(), Linear(5, 12), {.multiple_of = 5}); }),
              HasSubstr("has 12 features to divide"));
  const torch::nn::Embedding sparse(torch::nn::EmbeddingOptions(9, 2).sparse(true));
  EXPECT_THAT(error_from([&] { ddplaunch::ParallelEmbedding(ctx(), sparse); }),
              HasSubstr("sparse"));
  const Linear replicated(9, 9);
  ctx().replicate(replicated);
  EXPECT_THAT(error_from([&] { RowParallelLinear(ctx(), replicated); }), HasSubstr("already"));
  if (mesh().tensor.size() == 1) return;

  EXPECT_THAT(error_from([] { ColumnParallelLinear(ctx(), Linear(5, 1)); }),
              HasSubstr("at most 1 parts"));
  const Linear tied(9, 9);
  ColumnParallelLinear column(ctx(), tied);
  EXPECT_THAT(error_from([&] { RowParallelLinear(ctx(), tied); }), HasSubstr("in another way"));
  RowParallelLinear row(ctx(), Linear(9, 9));
  const torch::nn::Sequential net(column, row);
  ctx().replicate(net);
  const auto input = shared_randn({2, 9});
  EXPECT_THAT(error_from([&] { column(input + mesh().tensor.rank()); }),
              HasSubstr("the input of a ColumnParallelLinear of shape [9, 9] differs"));
  EXPECT_THAT(error_from([&] { row(input); }), HasSubstr("Give it a part"));
  EXPECT_THAT(error_from([&] { ddplaunch::parallel_cross_entropy(ctx(), input, input[0], 9); }),
              HasSubstr("this rank's part of [samples, classes]"));
  EXPECT_THAT(error_from([&] { row(column(input)).sum().backward(); }),
              HasSubstr("Call ctx.backward(loss)"));
  net.ptr()->zero_grad();
  ctx().backward(row(column(input)).sum());
  EXPECT_THAT(error_from([&] { torch::nn::utils::clip_grad_norm_(net->parameters(), 1); }),
              HasSubstr("Clip with ctx.clip_grad_norm"));
}

}  // namespace
