// Checkpoints and weight files of models that are divided among the ranks.

#include <fstream>
#include <iomanip>

#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/integration/on_every_rank/shared_dir.h"
#include "tests/support/error_from.h"

namespace {

using testing::HasSubstr;

class ModesInFiles : public testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(, ModesInFiles, testing::Values(Mode::kWhole, Mode::kSplit, Mode::kBoth),
                         name_of_mode);

TEST_P(ModesInFiles, ACheckpointGoesOnInEveryMode) {
  for (const Mode next_mode : {Mode::kWhole, Mode::kSplit, Mode::kSharded}) {
    const SharedDir dir;
    ModeTwins twins(GetParam());
    ddplaunch::AdamW own(twins.net->parameters(), 0.01);
    torch::optim::AdamW stock(twins.alone->parameters(), 0.01);
    twins.train(own, stock);
    {
      auto checkpoints = ctx().checkpoints(dir.path());
      checkpoints.track("net", twins.net).track("optimizer", own).save();
      checkpoints.wait();
    }
    twins.net = ModeTwins(next_mode).net;
    ddplaunch::AdamW next(twins.net->parameters());
    auto checkpoints = ctx().checkpoints(dir.path(), {.read_only = true});
    EXPECT_TRUE(checkpoints.track("net", twins.net).track("optimizer", next).restore());
    twins.train(next, stock);
    twins.expect_same_weights(1e-7);
  }
}

TEST_P(ModesInFiles, WeightsGoOutAndComeInAsPlainOnes) {
  const SharedDir dir;
  ModeTwins twins(GetParam());
  ddplaunch::export_weights(twins.net, dir.path() / "net.safetensors");
  ddplaunch::export_weights(twins.alone, dir.path() / "alone.safetensors");
  const auto bytes_of = [&](const char* name) {
    return (std::ostringstream() << std::ifstream(dir.path() / name).rdbuf()).str();
  };
  EXPECT_TRUE(bytes_of("net.safetensors") == bytes_of("alone.safetensors"));

  if (ctx().is_main()) torch::save(twins.alone, dir.path() / "alone.pt");
  auto checkpoints = ctx().checkpoints(dir.path());
  checkpoints.track("net", twins.net).save();
  checkpoints.wait();
  const std::string step = c10::str(std::setfill('0'), "step-", std::setw(8), ctx().steps());
  for (const auto& [name, prefix] : {std::pair<std::string, std::string>("net.safetensors", ""),
                                     {"alone.pt", ""},
                                     {step, "net/"}}) {
    for (const Mode mode : {Mode::kWhole, Mode::kSharded}) {
      twins.net = ModeTwins(mode).net;
      ddplaunch::load_weights(twins.net, dir.path() / name, {.prefix = prefix});
      twins.expect_same_weights(0);
    }
  }
}

TEST(ModesInFilesThatFail, ShapesAreThoseOfTheWholeAndAllRanksFailTogether) {
  const SharedDir dir;
  const ddplaunch::Sharded narrow(ctx(), torch::nn::Linear(5, 7));
  const ddplaunch::Sharded turned(ctx(), torch::nn::Linear(7, 5));
  auto checkpoints = ctx().checkpoints(dir.path());
  EXPECT_THAT(error_from([&] { checkpoints.track_per_rank("net", narrow); }),
              HasSubstr("'net/weight' is divided among the ranks"));
  checkpoints.track("net", narrow).save();
  checkpoints.wait();
  auto reading = ctx().checkpoints(dir.path(), {.read_only = true});
  EXPECT_THAT(error_from([&] { reading.track("net", turned).restore(); }),
              HasSubstr("is Float [7, 5] in the checkpoint and Float [5, 7] here"));
  EXPECT_THAT(
      error_from([&] { ddplaunch::export_weights(narrow, dir.path() / ".lock/a.safetensors"); }),
      HasSubstr("Check the path"));
}

TEST(ModesInFilesThatFail, AFilterMustKeepSomethingAndGiveEachItsOwnKey) {
  const SharedDir dir;
  const ddplaunch::Sharded block(ctx(), torch::nn::Linear(5, 7));
  const auto error_with = [&](const std::optional<std::string>& key) {
    return error_from([&] {
      ddplaunch::export_weights(block, dir.path() / "a.safetensors", {},
                                [&](const std::string& /*name*/) { return key; });
    });
  };
  EXPECT_THAT(error_with({}), HasSubstr("keeps none of the module's 2 tensors, such as 'weight'"));
  EXPECT_THAT(error_with("same"), HasSubstr("both 'weight' and 'bias' the key 'same'"));
  EXPECT_THAT(error_with(""), HasSubstr("return std::nullopt"));
  EXPECT_TRUE(is_empty(dir.path()));
  if (ctx().world_size() == 1) return;
  const auto by_rank = [](const std::string& name) { return c10::str(name, ctx().rank()); };
  EXPECT_THAT(error_from([&] {
                ddplaunch::export_weights(block, dir.path() / "a.safetensors", {}, by_rank);
              }),
              HasSubstr("rank 1 has 'bias' as 'bias1' where rank 0 has 'bias' as 'bias0'"));
}

TEST(ModesInFilesWithTies, AWeightGoesOnceUnderTheFirstNameThatTheFilterKeeps) {
  const SharedDir dir;
  torch::nn::Module tied;
  const auto weight = shared_randn({3});
  for (const char* name : {"first", "second", "third"}) tied.register_parameter(name, weight);
  const auto filter = [](const std::string& name) {
    return name == "first" ? std::nullopt : std::optional(name);
  };
  const auto file = dir.path() / "a.safetensors";
  ddplaunch::export_weights(tied, file, {.tied_once = true}, filter);
  torch::nn::Module second;
  second.register_parameter("second", torch::zeros({3}));
  ddplaunch::load_weights(second, file);
  EXPECT_TRUE(near(second.parameters()[0], weight, 0));
}

TEST(ModesInFilesThatFail, StateFromBeforeTheSplitIsRefused) {
  Mlp net;
  ddplaunch::AdamW optimizer(net.parameters());
  net.forward(torch::ones({1, 5})).sum().backward();
  optimizer.step();
  ctx().replicate(net, {.split = ddplaunch::Split::kState});
  ctx().backward(net.forward(five_wide(1)).sum());
  EXPECT_THAT(error_from([&] { optimizer.step(); }),
              HasSubstr("state for all of parameter '0.weight'"));
  EXPECT_EQ(net.hidden->weight.dim(), 2);
}

}  // namespace
