// Training a CompiledModule, beside the same function written with LibTorch's operators.

#include "tests/integration/on_every_rank/compiled_twins.h"
#include "tests/integration/on_every_rank/shared_dir.h"
#include "tests/support/error_from.h"
#include "tests/support/sim/ledger.h"

namespace {

using testing::HasSubstr;
using torch::Tensor;

class CompiledModes : public testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(, CompiledModes, every_mode(), name_of_mode);

// A rank with no rows takes the first, with a weight of 0, as a loader's dummy batch does.
void tagger_backward(ddplaunch::CompiledModule& net, const TaggedBatch& all, bool has_loss_inside,
                     bool sync) {
  const bool is_dummy = own_rows(all.tokens).size(0) == 0;
  std::vector<Tensor> inputs = all.inputs();
  for (Tensor& input : inputs) input = is_dummy ? input.slice(0, 0, 1) : own_rows(input);
  const auto outputs = net->forward(inputs);
  ctx().backward(has_loss_inside ? outputs.at(0) : tagger_loss(outputs.at(1), inputs[1]),
                 {.weight = inputs[2].sum() * (is_dummy ? 0 : 1), .sync = sync});
}

TEST_P(CompiledModes, FollowsOneProcessWithAccumulationAndClipping) {
  for (const bool recompute : {false, true}) {
    auto net = load_exported("tagger", GetParam(), recompute);
    ctx().replicate(net, {.split = split_for(GetParam())});
    const PlainWeights alone("tagger");
    ddplaunch::SGD own(net->parameters(), torch::optim::SGDOptions(0.1).momentum(0.5));
    torch::optim::SGD plain(alone.source->parameters(),
                            torch::optim::SGDOptions(0.1).momentum(0.5));
    for (const auto& [rows, length] : {std::pair(12, 9), {7, 1}, {1, 64}, {2, 2}}) {
      own.zero_grad();
      plain.zero_grad();
      const std::array halves{TaggedBatch::draw(rows, length), TaggedBatch::draw(4, 5)};
      const Tensor count = halves[0].mask.sum() + halves[1].mask.sum();
      for (const TaggedBatch& half : halves) {
        const bool is_last = &half == &halves[1];
        tagger_backward(net, half, /*has_loss_inside=*/is_last, /*sync=*/is_last);
        (tagger_loss(tagger_logits(alone, half), half.labels) * half.mask.sum() / count).backward();
      }
      const double norm = torch::nn::utils::clip_grad_norm_(alone.source->parameters(), 0.5);
      EXPECT_GT(norm, 0.5);
      EXPECT_NEAR(ctx().clip_grad_norm(net->parameters(), 0.5), norm, 1e-9);
      own.step();
      plain.step();
      ctx().step();
      expect_same_parameters(*net, *alone.source, 1e-9);
    }
  }
}

struct NoisyTrainer {
  explicit NoisyTrainer(Mode mode, bool recompute = false, bool gather_16_bit = false)
      : net(load_exported("noisy", mode, recompute)) {
    ctx().seed(5);
    ctx().replicate(net, {.split = split_for(mode), .gather_16_bit = gather_16_bit});
    optimizer = std::make_unique<ddplaunch::AdamW>(net->parameters(), 0.05);
  }

  void train(int first, int end, bool captures = false) {
    const auto work = [&](const Tensor& x) {
      optimizer->zero_grad();
      const auto casts = ctx().autocast(torch::kBFloat16);
      const Tensor loss = mean_loss(net->forward({x}).at(0));
      ctx().backward(loss, {.weight = x.size(0)});
      ctx().clip_and_step(*optimizer, 1);
      ++runs_on_the_host;
      return loss.detach();
    };
    auto captured = ctx().capture(work);
    for (int step = first; step < end; ++step) {
      const std::int64_t rows = 4 * ctx().world_size() + 1;
      const Tensor x =
          own_rows(torch::arange(5 * rows, torch::kFloat).add(step).square().sin().view({rows, 5}));
      captures ? captured(x.to(ctx().device())) : work(x.to(ctx().device()));
      ctx().step();
    }
  }

  void expect_same_as(const NoisyTrainer& other, double tolerance = 0) const {
    for (const auto& list :
         {&torch::nn::Module::named_parameters, &torch::nn::Module::named_buffers}) {
      const auto theirs = (*other.net.*list)(true);
      for (const auto& item : (*net.*list)(true)) {
        EXPECT_TRUE(near(*item, theirs[item.key()], tolerance)) << item.key();
      }
    }
  }

  ddplaunch::CompiledModule net;
  std::unique_ptr<ddplaunch::AdamW> optimizer;
  int runs_on_the_host = 0;
};

TEST_P(CompiledModes, DropoutAndBatchNormResumeToTheSameBits) {
  NoisyTrainer unbroken(GetParam());
  unbroken.train(0, 6);
  const SharedDir folder;
  for (const int first : {0, 3}) {
    NoisyTrainer broken(GetParam());
    auto checkpoints = ctx().checkpoints(folder.path());
    checkpoints.track("net", broken.net);
    checkpoints.track("optimizer", *broken.optimizer);
    checkpoints.restore();
    broken.train(first, first + 3);
    first == 0 ? checkpoints.save() : broken.expect_same_as(unbroken);
  }
  EXPECT_EQ(unbroken.net->named_buffers()["2.norm.num_batches_tracked"].item<std::int64_t>(), 6);
}

TEST_P(CompiledModes, RecomputingGatheringIn16BitsAndCapturingChangeNoBit) {
  NoisyTrainer usual(GetParam());
  usual.train(0, 8);
  NoisyTrainer lean(GetParam(), /*recompute=*/true, /*gather_16_bit=*/true);
  lean.train(0, 8);
  lean.expect_same_as(usual);
  NoisyTrainer captured(GetParam());
  captured.train(0, 8, /*captures=*/true);
  captured.expect_same_as(usual, ctx().device().is_cpu() ? 0 : 1e-4);
  EXPECT_EQ(captured.runs_on_the_host < 8, !ctx().device().is_cpu());
}

TEST_P(CompiledModes, ACheckpointLeavesOutFrozenWeightsAndRefusesOthers) {
  const SharedDir folder;
  const auto with_frozen_base = [](Mode mode) {
    auto net = load_exported("tagger", mode);
    for (const auto& parameter : net->named_parameters()) {
      if (!parameter.key().ends_with("up.weight")) parameter->requires_grad_(false);
    }
    ctx().replicate(net, {.split = split_for(mode)});
    return net;
  };
  auto net = with_frozen_base(GetParam());
  auto checkpoints = ctx().checkpoints(folder.path(), {.trained_only = true});
  checkpoints.track("net", net);
  tagger_backward(net, TaggedBatch::draw(6, 4), true, true);
  ddplaunch::SGD(net->parameters(), 1).step();
  checkpoints.save();
  checkpoints.wait();

  const auto whole = with_frozen_base(Mode::kWhole);
  auto reading = ctx().checkpoints(folder.path(), {.read_only = true});
  EXPECT_TRUE(reading.track("net", whole).restore());
  expect_same_parameters(*net, *whole, 0);
  whole->named_parameters()["blocks.1.down.weight"].add_(1);
  EXPECT_THAT(error_from([&] { reading.restore(); }), HasSubstr("'net/blocks.1.down.weight' has"));
}

TEST_P(CompiledModes, WeightsAndCheckpointsLoadInAnotherMode) {
  const SharedDir folder;
  auto net = load_exported("tagger", GetParam());
  ctx().replicate(net, {.split = split_for(GetParam())});
  tagger_backward(net, TaggedBatch::draw(6, 4), true, true);
  ddplaunch::SGD(net->parameters(), 1).step();
  ddplaunch::export_weights(net, folder.path() / "model.safetensors");
  std::stringstream archive;
  torch::save(net, archive);
  {
    auto checkpoints = ctx().checkpoints(folder.path() / "run");
    checkpoints.track("net", net);
    checkpoints.restore();
    checkpoints.save();
  }

  const PlainWeights loaded("tagger");
  EXPECT_FALSE(
      near(joined(net->parameters()[0], loaded["embedding.weight"]), loaded["embedding.weight"]));
  ddplaunch::load_weights(loaded.source, folder.path() / "model.safetensors");
  expect_same_parameters(*net, *loaded.source, 0);
  auto unpacked = load_exported("tagger", GetParam());
  torch::load(unpacked, archive, torch::kCPU);
  expect_same_parameters(*unpacked, *loaded.source, 0);
  auto other = load_exported("tagger", shards(GetParam()) ? Mode::kWhole : Mode::kSharded);
  ctx().replicate(other);
  auto checkpoints = ctx().checkpoints(folder.path() / "run");
  checkpoints.track("net", other);
  checkpoints.restore();
  expect_same_parameters(*other, *loaded.source, 0);
}

TEST(Compiled, HasPythonsNamesAndListsATiedWeightOnce) {
  const ddplaunch::CompiledModule net(exported_model("tagger"));
  const auto names = net->named_parameters().keys();
  EXPECT_EQ(net->name(), "Tagger");
  EXPECT_EQ(names.size(), 22);
  EXPECT_THAT(std::vector(names.begin(), names.begin() + 4),
              testing::ElementsAre("embedding.weight", "blocks.0.shift", "blocks.0.offset",
                                   "blocks.0.norm.weight"));
  EXPECT_TRUE(net->buffers().empty());
  EXPECT_FALSE(net->named_parameters()["blocks.1.down.weight"].requires_grad());

  const ScratchDir folder;
  Layers outer;
  outer.add(net);
  ddplaunch::export_weights(outer, folder.path() / "all.safetensors");
  torch::nn::Linear head(torch::nn::LinearOptions(7, 13).bias(false));
  head->to(torch::kDouble);
  ddplaunch::load_weights(head, folder.path() / "all.safetensors", {.prefix = "0.head."});
  EXPECT_TRUE(near(head->weight, net->parameters()[0], 0));
  EXPECT_TRUE(ddplaunch::load_weights(net, exported_model("tagger")).unexpected.empty());
}

TEST(Compiled, TakesNamedInputsInAnyLayoutAndAnyGradMode) {
  PlainWeights net("tagger");
  const auto batch = TaggedBatch::draw(5, 3);
  const auto expected = tagger_logits(net, batch);
  const auto call = [&] {
    return net.source->forward_named({{"mask", batch.mask},
                                      {"tokens", batch.tokens.t().contiguous().t()},
                                      {"labels", batch.labels.repeat({1, 2}).slice(1, 3)}});
  };
  auto outputs = call();
  EXPECT_EQ(outputs.size(), 3);
  EXPECT_TRUE(near(outputs["logits"], expected, 1e-12));
  EXPECT_TRUE(near(outputs["loss"], tagger_loss(expected, batch.labels), 1e-12));
  EXPECT_TRUE(near(outputs["best"], expected.argmax(-1), 0));
  {
    const torch::NoGradGuard no_grad;
    EXPECT_FALSE(call()["loss"].requires_grad());
  }
  const c10::InferenceMode inference;
  EXPECT_TRUE(near(call()["logits"], expected, 1e-12));
}

TEST(Compiled, EvalModeHasGradientsAndLeavesTheBuffers) {
  PlainWeights net("noisy");
  const Tensor x = shared_randn({64, 5}).requires_grad_();
  const Tensor dropped = net.source->forward({x}).at(0);
  EXPECT_NEAR(dropped.eq(0).to(torch::kFloat).mean().item<double>(), 0.25, 0.1);
  EXPECT_FALSE(near(net.source->forward({x}).at(0), dropped));
  dropped.sum().backward();  // The second call has changed the buffers, as in a GAN's step.
  const Tensor mean = torch::linear(x, net["0.linear.weight"]).mean(0);
  EXPECT_TRUE(near(net["0.norm.running_mean"], 0.19 * mean, 1e-3));

  net.source->eval();
  const Tensor one = x.slice(0, 0, 1);
  const std::vector leaves{x, net["0.linear.weight"], net["2.norm.bias"]};
  const Tensor compiled = net.source->forward({one}).at(0);
  const Tensor plain = noisy_forward(net, one);
  EXPECT_TRUE(near(compiled, plain, 1e-2));
  const auto expected = torch::autograd::grad({plain.sum()}, leaves);
  for (const bool retains : {true, false}) {
    const auto gradients = torch::autograd::grad({compiled.sum()}, leaves, {}, retains);
    for (const std::size_t leaf : {0, 1, 2}) {
      EXPECT_TRUE(near(gradients[leaf], expected[leaf], 2e-2));
    }
  }
  EXPECT_THAT(error_from([&] { compiled.sum().backward(); }), HasSubstr("a second time"));
  EXPECT_EQ(net["0.norm.num_batches_tracked"].item<std::int64_t>(), 2);
}

TEST(Compiled, TheWholeModuleCanBeOneShardedBlock) {
  ddplaunch::CompiledModule inner(exported_model("tagger"));
  ddplaunch::Sharded net(ctx(), inner);
  ctx().replicate(net);
  const PlainWeights alone("tagger");
  const auto batch = TaggedBatch::draw(3, 4);
  ctx().backward(net->forward(batch.inputs()).at(0));
  tagger_loss(tagger_logits(alone, batch), batch.labels).backward();
  const Tensor expected = alone["blocks.1.up.weight"].grad();
  EXPECT_TRUE(near(joined(net->named_parameters()["blocks.1.up.weight"].grad() * 1, expected),
                   expected, 1e-12));
  EXPECT_THAT(error_from([&] { inner->forward(batch.inputs()); }), HasSubstr("outside its block"));
}

TEST(Compiled, GradientsComeBlockByBlockFromTheLast) {
  PlainWeights net("tagger");
  std::vector<std::string> events;
  for (const std::string block : {"0", "1", "2"}) {
    net["blocks." + block + ".shift"].register_hook(
        [&, block](const Tensor& /*gradient*/) { events.push_back(block); });
  }
  net.source->forward(TaggedBatch::draw(2, 2).inputs()).at(0).backward();
  EXPECT_THAT(events, testing::ElementsAre("2", "1", "0"));
  EXPECT_FALSE(net["blocks.0.shift"].grad().is_alias_of(net["blocks.0.offset"].grad()));
}

TEST(Compiled, WeightsAreReadOnTheHostAndMovedOnce) {
  const bool counts = ctx().device().is_privateuseone();
  const auto uploaded = [&] {
    return counts ? sim::ledger(ctx().device().index()).uploaded_bytes : 0;
  };
  const std::int64_t before = uploaded();
  ddplaunch::CompiledModule net(exported_model("tagger"));
  std::int64_t bytes = 0;
  for (const Tensor& parameter : net->parameters()) {
    EXPECT_TRUE(parameter.is_cpu());
    bytes += static_cast<std::int64_t>(parameter.nbytes());
  }
  ctx().replicate(net);
  if (!counts) return;
  EXPECT_EQ(uploaded() - before, bytes);
  const auto inputs = TaggedBatch::draw(2, 2).inputs();
  const std::int64_t before_forward = uploaded();
  for (int call = 0; call < 2; ++call) net->forward(inputs);
  EXPECT_EQ(uploaded() - before_forward, 64 * sizeof(double));  // The constant `positions`.
  for (int device = 0; device < sim::kDevices; ++device) {
    EXPECT_EQ(sim::ledger(device).has_context, device == ctx().device().index()) << device;
  }
}

}  // namespace
