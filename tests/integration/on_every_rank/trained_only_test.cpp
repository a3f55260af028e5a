// Checkpoints that leave out the frozen parameters.

#include <fstream>
#include <iomanip>

#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/integration/on_every_rank/shared_dir.h"
#include "tests/support/error_from.h"

namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using torch::Tensor;

// Block 1 is wholly frozen, block 2 in part, and the first layer is frozen and never sharded.
bool is_in_base(const std::string& name) {
  return name.starts_with("0.") || name.starts_with("1.") || name.starts_with("2.up");
}

// The base is equal in all of these, whatever the seed and the number of ranks are.
torch::nn::Sequential pretrained_blocks(Mode mode) {
  torch::nn::Sequential net;
  const auto with_base = [&](auto layer) {
    for (const auto& parameter : layer->named_parameters()) {
      if (!is_in_base(c10::str(net->size(), '.', parameter.key()))) continue;
      const Tensor wave = torch::arange(parameter->numel()).add(net->size()).square().sin() / 2;
      parameter->requires_grad_(false).copy_(wave.view_as(*parameter));
    }
    return layer;
  };
  net->push_back(with_base(torch::nn::Linear(5, 7)));
  for (int block = 0; block < 2; ++block) add_block(net, mode, with_base(Residual()));
  net->push_back(torch::nn::Linear(7, 2));
  return net;
}

struct FineTuningRun {
  FineTuningRun(Mode mode, const SharedDir& dir,
                const ddplaunch::CheckpointOptions& options = {.trained_only = true})
      : twins(mode, pretrained_blocks), checkpoints(ctx().checkpoints(dir.path(), options)) {
    checkpoints.track("net", twins.net).track("optimizer", optimizer);
  }

  Tensor operator[](const std::string& name) const { return twins.net->named_parameters()[name]; }

  // With even, uneven and empty slices.
  void train() {
    for (const std::int64_t rows : {6, 7, 1}) {
      optimizer.zero_grad();
      twins.replicated_backward(twins.batch(rows));
      optimizer.step();
      ctx().step();
    }
  }

  void save() {
    checkpoints.save();
    checkpoints.wait();
  }

  // Collective. The full values.
  std::vector<Tensor> weights() const {
    std::vector<Tensor> all;
    for (const Joined& one : join_each(twins.net->parameters(), twins.alone->parameters())) {
      all.push_back(one.whole);
    }
    return all;
  }

  ModeTwins twins;
  ddplaunch::AdamW optimizer{twins.net->parameters(), 0.05};
  ddplaunch::Checkpoints checkpoints;
};

void expect_equal_tensors(const std::vector<Tensor>& actual, const std::vector<Tensor>& expected,
                          double tolerance = 0) {
  for (std::size_t index = 0; index < expected.size(); ++index) {
    EXPECT_TRUE(near(actual.at(index), expected[index], tolerance)) << index;
  }
}

std::filesystem::path checkpoint_of_this_step(const SharedDir& dir) {
  return dir.path() / c10::str(std::setfill('0'), "step-", std::setw(8), ctx().steps());
}

// A module with other values misses exactly what the checkpoint has left out.
std::vector<std::string> left_out_of(const std::filesystem::path& checkpoint,
                                     const std::string& prefix = "net/") {
  auto other = pretrained_blocks(Mode::kWhole);
  for (const Tensor& parameter : other->parameters()) parameter.detach().fill_(7);
  return ddplaunch::load_weights(other, checkpoint, {.strict = false, .prefix = prefix}).missing;
}

std::vector<std::string> base_without(const std::vector<std::string>& changed = {}) {
  std::vector<std::string> names = pretrained_blocks(Mode::kWhole)->named_parameters().keys();
  std::erase_if(names, [&](const std::string& name) {
    return !is_in_base(name) || std::ranges::count(changed, name) > 0;
  });
  return names;
}

class FineTuning : public testing::TestWithParam<Mode> {
 protected:
  static Mode other_mode() { return shards(GetParam()) ? Mode::kSplit : Mode::kSharded; }

  SharedDir dir_;
};
INSTANTIATE_TEST_SUITE_P(, FineTuning, testing::Values(Mode::kWhole, Mode::kSplit, Mode::kBoth),
                         name_of_mode);

TEST_P(FineTuning, ResumesToTheSameBitsAndInAnotherModeWithTheOptionOff) {
  std::vector<Tensor> expected;
  {
    FineTuningRun first(GetParam(), dir_);
    first.train();
    first.save();
    EXPECT_EQ(left_out_of(checkpoint_of_this_step(dir_)), base_without());
    std::string manifest;
    std::ifstream(checkpoint_of_this_step(dir_) / "manifest.json") >> manifest;
    EXPECT_THAT(manifest, AllOf(HasSubstr(R"("version":3)"), HasSubstr(R"("frozen":11)")));
    first.train();
    expected = first.weights();
  }
  for (const bool is_same : {true, false}) {
    FineTuningRun next(is_same ? GetParam() : other_mode(), dir_, {.trained_only = is_same});
    EXPECT_TRUE(next.checkpoints.restore());
    next.train();
    expect_equal_tensors(next.weights(), expected, is_same ? 0 : 1e-7);
  }
}

TEST_P(FineTuning, AWrongBaseIsRefusedByNameAndChangesNothing) {
  FineTuningRun(other_mode(), dir_).save();
  FineTuningRun next(GetParam(), dir_);
  // If it is sharded, only the last shard has the two values that trade places.
  const Tensor values = next["1.up.weight"].view(-1).slice(0, -2);
  const auto swap_two_values = [&] {
    if (!shards(GetParam()) || (ctx().rank() + 1) % shard_ranks() == 0) {
      values.copy_(values.flip(0));
    }
  };
  swap_two_values();
  const auto before = next.weights();
  EXPECT_THAT(
      error_from([&] { next.checkpoints.restore(); }),
      AllOf(HasSubstr("load the base weights"),
            testing::ContainsRegex("started.\n  'net/1.up.weight' has the digest [^\n]*$")));
  const auto load = [&] {
    return ddplaunch::load_weights(next.twins.net, checkpoint_of_this_step(dir_),
                                   {.prefix = "net/"});
  };
  EXPECT_THAT(error_from(load), HasSubstr("'1.up.weight', which was frozen with other values"));
  expect_equal_tensors(next.weights(), before);

  swap_two_values();
  EXPECT_THAT(load().missing, IsEmpty());
  const auto loaded = next.weights();
  EXPECT_FALSE(loaded.back().equal(before.back()));
  EXPECT_TRUE(next.checkpoints.restore());
  expect_equal_tensors(next.weights(), loaded);
  next.train();
  next.save();
  EXPECT_EQ(left_out_of(checkpoint_of_this_step(dir_)), base_without());
}

TEST_P(FineTuning, WhatWasTrainedOrChangedIsSavedInEveryLaterRun) {
  const std::vector<std::string> changed{"0.weight", "0.bias", "1.gain", "1.up.bias",
                                         "2.up.weight"};
  std::vector<Tensor> expected;
  {
    FineTuningRun first(GetParam(), dir_);
    first.save();
    first["1.up.bias"].requires_grad_(true);
    first["3.bias"].requires_grad_(false);
    first.train();
    first["1.up.bias"].requires_grad_(false);
    first["0.weight"].view(-1)[3].add_(1);
    first["0.bias"].data().mul_(2);
    // If it is sharded, only one rank has a value to change.
    if (first["1.gain"].numel() > 0) first["1.gain"].add_(1);
    first["2.up.weight"].data().neg_();
    first["1.down.weight"].mul_(1);
    first.save();
    expected = first.weights();
  }
  for (const Mode mode : {other_mode(), GetParam()}) {
    FineTuningRun next(mode, dir_);
    EXPECT_TRUE(next.checkpoints.restore());
    expect_equal_tensors(next.weights(), expected);
    ctx().step();
    next.save();
    EXPECT_EQ(left_out_of(checkpoint_of_this_step(dir_)), base_without(changed));
  }
}

TEST_P(FineTuning, AFullCheckpointOpensAndItsOwnFrozenValuesAreKept) {
  {
    FineTuningRun full(other_mode(), dir_, {});
    full["1.up.bias"].add_(1);
    full.save();
    EXPECT_THAT(left_out_of(checkpoint_of_this_step(dir_)), IsEmpty());
  }
  FineTuningRun next(GetParam(), dir_);
  EXPECT_TRUE(next.checkpoints.restore());
  ctx().step();
  next.save();
  EXPECT_EQ(left_out_of(checkpoint_of_this_step(dir_)), base_without({"1.up.bias"}));
}

TEST_P(FineTuning, AveragesAndTheBestModelLeaveTheBaseOutToo) {
  std::vector<Tensor> averaged;
  {
    FineTuningRun first(GetParam(), dir_);
    first["0.weight"][0].fill_(-0.0);
    ddplaunch::AveragedWeights average(first.twins.net);
    first.checkpoints.track("average", average);
    first.train();
    // This average differs from its parameter, though that ends as it began.
    first["0.bias"].neg_();
    average.update(0.75);
    first["0.bias"].neg_();
    first.save();
    EXPECT_EQ(left_out_of(checkpoint_of_this_step(dir_), "average/"), base_without({"0.bias"}));
    const auto applied = average.apply();
    EXPECT_TRUE(first.checkpoints.save_if_best(1, ddplaunch::Best::kMin));
    first.checkpoints.wait();
    EXPECT_EQ(left_out_of(dir_.path() / "best-1"), base_without({"0.bias"}));
    averaged = first.weights();
  }
  FineTuningRun next(other_mode(), dir_);
  ddplaunch::AveragedWeights average(next.twins.net);
  next["0.weight"][0].zero_();  // The base may be completed after track.
  EXPECT_TRUE(next.checkpoints.track("average", average).restore());
  {
    const auto applied = average.apply();
    expect_equal_tensors(next.weights(), averaged);
  }
  EXPECT_TRUE(next.checkpoints.restore_best());
  expect_equal_tensors(next.weights(), averaged);
  next["1.up.weight"].add_(1);
  EXPECT_THAT(error_from([&] { next.checkpoints.restore_best(); }), HasSubstr("'net/1.up.weight'"));
}

struct TiedWithStatistics : Layers {
  explicit TiedWithStatistics(torch::MemoryFormat format) {
    conv->to(torch::kBFloat16);
    conv->weight.set_data(
        torch::arange(54, torch::kBFloat16).view({2, 3, 3, 3}).contiguous(format));
    register_parameter("tied", conv->weight);
    for (const Tensor& parameter : parameters()) parameter.requires_grad_(false);
  }

  torch::nn::Conv2d conv = add(torch::nn::Conv2d(torch::nn::Conv2dOptions(3, 2, 3).bias(false)));
  torch::nn::BatchNorm1d norm = add(torch::nn::BatchNorm1d(5));
};

TEST(FineTuningOfOtherModules, BuffersAreSavedAndTheDigestIgnoresTiesLayoutAndDevice) {
  const SharedDir dir;
  TiedWithStatistics first(torch::MemoryFormat::ChannelsLast);
  ctx().replicate(first);
  auto checkpoints = ctx().checkpoints(dir.path(), {.trained_only = true});
  checkpoints.track("net", first);
  first.norm(five_wide(4));
  checkpoints.save();
  checkpoints.wait();

  TiedWithStatistics on_host(torch::MemoryFormat::Contiguous);
  auto reading = ctx().checkpoints(dir.path(), {.read_only = true});
  EXPECT_TRUE(reading.track("net", on_host).restore());
  expect_equal_tensors(on_host.buffers(), first.buffers());
  on_host.conv->weight.add_(1);
  EXPECT_THAT(error_from([&] { reading.restore(); }), HasSubstr("'net/tied' has the digest"));
  on_host.conv->to(torch::kFloat);
  EXPECT_THAT(error_from([&] { reading.restore(); }),
              HasSubstr("'net/tied' is BFloat16 [2, 3, 3, 3] in the checkpoint and Float"));
}

TEST(FineTuningOfOtherModules, FrozenValuesThatDifferBetweenRanks) {
  const SharedDir dir;
  std::array<torch::nn::Module, 2> modules;
  for (auto& module : modules) {
    module.register_parameter("weight", torch::full({3}, ctx().rank()), /*requires_grad=*/false);
  }
  auto checkpoints = ctx().checkpoints(dir.path(), {.trained_only = true});
  checkpoints.track("shared", modules[0]).track_per_rank("own", modules[1]);
  EXPECT_TRUE(checkpoints.save_if_best(1, ddplaunch::Best::kMin));
  EXPECT_TRUE(checkpoints.restore_best());
  EXPECT_EQ(modules[0].parameters()[0].sum().item<int>(), 0);
  if (ctx().rank() + 1 == ctx().world_size()) modules[1].parameters()[0].add_(1);
  EXPECT_THAT(
      error_from([&] { checkpoints.restore_best(); }),
      AllOf(HasSubstr(c10::str("rank ", ctx().world_size() - 1)), HasSubstr("'own/weight'")));
}

TEST(FineTuningOfOtherModules, WhatWasTrainedBeforeTrackIsNoPartOfTheBase) {
  const SharedDir dir;
  ModeTwins twins(Mode::kSharded, pretrained_blocks);
  twins.replicated_backward(twins.batch(4));
  torch::optim::SGD(twins.net->parameters(), 0.1).step();
  for (const Tensor& parameter : twins.net->parameters()) parameter.requires_grad_(false);
  auto checkpoints = ctx().checkpoints(dir.path(), {.trained_only = true});
  checkpoints.track("net", twins.net).save();
  checkpoints.wait();
  EXPECT_EQ(left_out_of(checkpoint_of_this_step(dir)), base_without());
}

TEST(FineTuningOfOtherModules, OneChangedValueIsSavedHoweverItWasWritten) {
  const SharedDir dir;
  torch::nn::Module module;
  const auto add = [&](const char* name) {
    return module.register_parameter(name, torch::ones({4096}, ctx().device()), false);
  };
  const std::array weights{add("data"), add("detach"), add("set_data")};
  auto checkpoints = ctx().checkpoints(dir.path(), {.trained_only = true});
  checkpoints.track("net", module);
  weights[0].data()[1].add_(1);
  weights[1].detach()[1].add_(1);  // With the next line, the checksum stays the same.
  weights[1].detach()[2].mul_(0.5);
  weights[2].set_data(weights[1].clone());
  checkpoints.save();
  checkpoints.wait();
  const ddplaunch::WeightsOptions options{.strict = false, .prefix = "net/"};
  EXPECT_THAT(ddplaunch::load_weights(module, checkpoint_of_this_step(dir), options).missing,
              testing::IsEmpty());
}

}  // namespace
