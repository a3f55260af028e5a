// What a CompiledModule refuses: other files, other inputs, and calls that would be silently wrong.

#include <fstream>

#include "tests/integration/on_every_rank/compiled_twins.h"
#include "tests/support/error_from.h"
#include "tests/support/scratch_dir.h"
#include "tests/support/source_file.h"

namespace {

using testing::AllOf;
using testing::HasSubstr;
using torch::Tensor;

std::string why_not_loaded(const std::filesystem::path& path) {
  try {
    const ddplaunch::CompiledModule net(path);
  } catch (const ddplaunch::PermanentFailure& failure) {
    return failure.what();
  }
  return "(it was loaded)";
}

TEST(CompiledFiles, AnotherVersionOrTargetIsNamed) {
  EXPECT_THAT(
      why_not_loaded(exported_model("other_torch")),
      AllOf(HasSubstr("other_torch.ddpm"), HasSubstr("PyTorch 1.0.0"), HasSubstr("torch==2.")));
  EXPECT_THAT(why_not_loaded(exported_model("newer_format")), HasSubstr("format version 2"));
  PlainWeights net("other_device");
  EXPECT_THAT(error_from([&] { net.source->forward({five_wide(2)}); }),
              HasSubstr("Export the model on the kind of device"));
  // Its weights are never lost.
  EXPECT_TRUE(ddplaunch::load_weights(net.source, exported_model("other_torch")).missing.empty());
}

TEST(CompiledFiles, DamageAnywhereIsFoundBeforeAnyCodeRuns) {
  const ScratchDir folder;
  std::ifstream source(exported_model("noisy"), std::ios::binary);
  const std::string whole(std::istreambuf_iterator<char>(source), {});
  const auto why = [&](const std::string& content) {
    std::ofstream(folder.path() / "model.ddpm", std::ios::binary) << content;
    return why_not_loaded(folder.path() / "model.ddpm");
  };
  const Tensor weight = ddplaunch::CompiledModule(exported_model("noisy"))->parameters()[3];
  const std::string values(static_cast<const char*>(weight.const_data_ptr()), weight.nbytes());
  for (const std::string& part :
       {values, std::string("\177ELF"), std::string("class_name"), std::string("running_var")}) {
    std::string damaged = whole;
    damaged.at(whole.find(part) + 1) ^= 1;
    EXPECT_THAT(why(damaged), AllOf(HasSubstr("model.ddpm"), HasSubstr("damaged")));
  }
  EXPECT_THAT(why(whole.substr(0, whole.size() / 2)), HasSubstr("Copy or export it again"));
  for (const char* other : {"", "some text"}) {
    EXPECT_THAT(why(other), HasSubstr("no exported model"));
  }
  torch::save(torch::nn::Linear(2, 2), (folder.path() / "weights.pt").string());
  EXPECT_THAT(why_not_loaded(folder.path() / "weights.pt"), HasSubstr("no exported model"));
  EXPECT_THAT(why_not_loaded(folder.path() / "absent.ddpm"), HasSubstr("absent.ddpm"));
}

TEST(CompiledCalls, OtherInputsAreNamed) {
  PlainWeights net("tagger");
  const auto [tokens, labels, mask] = TaggedBatch::draw(3, 4);
  const auto why = [&](const std::vector<Tensor>& inputs) {
    return error_from([&] { net.source->forward(inputs); });
  };
  EXPECT_THAT(why({tokens, labels}), HasSubstr("inputs tokens, labels, mask, and gets 2"));
  EXPECT_THAT(why({tokens, {}, mask}), HasSubstr("'labels' is undefined"));
  EXPECT_THAT(why({tokens, mask, labels}), HasSubstr("'labels' is Bool, but was exported as Long"));
  EXPECT_THAT(why({tokens[0], labels, mask}), HasSubstr("[4], but was exported as [any, any]"));
  EXPECT_THAT(why({tokens, labels.slice(0, 1), mask}),
              HasSubstr("labels.size(0) == tokens.size(0)"));
  EXPECT_THAT(why(TaggedBatch::draw(2, 65).inputs()), HasSubstr("tokens.size(1) <= 64"));
  EXPECT_THAT(why(TaggedBatch::draw(0, 4).inputs()), HasSubstr("no empty tensor"));
  EXPECT_THAT(error_from([&] { net.source->forward_named({{"ids", tokens}}); }),
              HasSubstr("tokens, labels, mask, and gets ids"));
  PlainWeights noisy("noisy");
  EXPECT_THAT(error_from([&] { noisy.source->forward({five_wide(1)}); }),
              HasSubstr("input.size(0) >= 2"));
}

TEST(CompiledCalls, WhatTheCodeCannotFollowIsRefused) {
  const auto inputs = TaggedBatch::draw(3, 4).inputs();
  const auto why_after = [&](const auto& change) {
    PlainWeights net("tagger");
    change(net);
    return error_from([&] { net.source->forward(inputs); });
  };
  EXPECT_THAT(why_after([](auto& net) { net["blocks.0.down.weight"].requires_grad_(true); }),
              AllOf(HasSubstr("'blocks.0.down.weight'"), HasSubstr("was frozen at the export")));
  EXPECT_THAT(why_after([](auto& net) { net.source->to(torch::kFloat); }),
              HasSubstr("is Float, but was exported as Double"));
  EXPECT_THAT(why_after([](auto& net) { net.source->children()[1]->eval(); }),
              HasSubstr("another mode"));
  EXPECT_THAT(why_after([](auto& net) { net["blocks.0.shift"].set_data(net["blocks.0.up.bias"]); }),
              HasSubstr("takes the shape [7], and gets [11]"));
  {
    const auto casts = ctx().autocast(torch::kBFloat16);
    EXPECT_THAT(why_after([](auto& /*net*/) {}), HasSubstr("its code has no casts"));
  }
  PlainWeights train_only("train_only");
  train_only.source->eval();
  EXPECT_THAT(error_from([&] { train_only.source->forward({five_wide(2)}); }),
              HasSubstr("without the mode 'eval'"));
}

TEST(CompiledCalls, AutogradStillNoticesChangesInPlace) {
  PlainWeights noisy("noisy");
  const Tensor saved_output = noisy.source->forward({five_wide(4)}).at(0);
  EXPECT_THAT(error_from([&] { saved_output.mul_(2).sum().backward(); }), HasSubstr("inplace"));

  PlainWeights net("tagger");
  const auto inputs = TaggedBatch::draw(3, 4).inputs();
  // Backward may read a weight through a view that the code has made.
  for (const char* name : {"blocks.2.up.weight", "blocks.1.down.weight", "embedding.weight"}) {
    const Tensor loss = net.source->forward(inputs).at(0);
    net[name].detach().mul_(2);
    EXPECT_THAT(error_from([&] { loss.backward(); }), HasSubstr("inplace")) << name;
  }
  EXPECT_THAT(error_from([&] { net.source->forward(inputs).at(0).backward({}, true, true); }),
              HasSubstr("no second derivative"));
}

// A linear layer with the weight [[1, 2]] and the bias 3, for x86-64-v3.
TEST(StoredModel, Format1StillOpens) {
  const std::string path = source_file("tests/fixtures/ddpm-1/linear/model.ddpm");
  const torch::nn::Linear plain(2, 1);
  ddplaunch::load_weights(plain, path);
  EXPECT_TRUE(near(plain->weight, torch::tensor({{1.0, 2.0}}), 0));
  if (std::string(TORCH_VERSION) != "2.14.1") {
    EXPECT_THAT(why_not_loaded(path), HasSubstr("compiled with PyTorch 2.14.1"));
    return;
  }
  ddplaunch::CompiledModule net(path);
  const Tensor x = torch::tensor({{1.0, 10.0}, {2.0, 20.0}, {3.0, 30.0}});
  const Tensor y = net->forward({x}).at(0);
  EXPECT_TRUE(near(y, torch::tensor({{24.0}, {45.0}, {66.0}}), 0));
  y.sum().backward();
  EXPECT_TRUE(near(net->named_parameters()["weight"].grad(), torch::tensor({{6.0, 60.0}}), 0));
  EXPECT_THAT(error_from([&] { net->forward({x.detach().requires_grad_()}); }),
              HasSubstr("input 'input' needs a gradient"));
  EXPECT_THAT(error_from([&] { ddplaunch::CompiledModule(path, {.recompute_blocks = true}); }),
              HasSubstr("has no blocks"));
}

}  // namespace
