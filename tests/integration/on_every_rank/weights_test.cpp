// load_weights and export_weights, on files that LibTorch and we make. python_weights_test.py has
// those of Python.

#include <torch/script.h>

#include "tests/integration/on_every_rank/twins.h"
#include "tests/support/error_from.h"
#include "tests/support/scratch_dir.h"
#include "tests/support/source_file.h"

namespace {

using ddplaunch::export_weights;
using ddplaunch::load_weights;

class Weights : public testing::Test {
 protected:
  Weights() { target_.to(ctx().device()); }

  std::string refusal(const std::filesystem::path& path,
                      const ddplaunch::WeightsOptions& options = {}) {
    const auto before = target_.out->bias.clone();
    const std::string message = error_from([&] { load_weights(target_, path, options); });
    EXPECT_TRUE(target_.out->bias.equal(before));
    return message;
  }

  void expect_loaded(const std::filesystem::path& path,
                     const ddplaunch::WeightsOptions& options = {}) {
    for (const auto& parameter : target_.parameters()) parameter.detach().zero_();
    load_weights(target_, path, options);
    for (const auto& parameter : source_->named_parameters()) {
      EXPECT_TRUE(
          near(target_.named_parameters()[parameter.key()], parameter->to(torch::kFloat), 0));
    }
  }

  ScratchDir dir_;
  std::filesystem::path file_ = dir_.path() / "model.safetensors";
  std::shared_ptr<Mlp> source_ = std::make_shared<Mlp>();
  Mlp target_;
};

TEST_F(Weights, TravelThroughAFileOrItsFolderInAnyFloatingType) {
  for (const auto dtype : {torch::kDouble, torch::kHalf, torch::kBFloat16}) {
    source_->to(dtype);
    export_weights(source_, file_);
    expect_loaded(file_);
    expect_loaded(dir_.path());
  }
}

TEST_F(Weights, ALargeTensorIsConvertedInPieces) {
  Layers narrow;
  Layers wide;
  const auto values =
      narrow.register_buffer("all", torch::randn({1, 3, 1001, 1501}).to(torch::kBFloat16));
  const auto loaded =
      wide.register_buffer("all", torch::zeros({1, 3, 1501, 1001}, ctx().device()).mT());
  export_weights(narrow, file_);
  load_weights(wide, file_);
  EXPECT_TRUE(loaded.cpu().equal(values.to(torch::kFloat)));
}

TEST_F(Weights, ComeFromLibTorchsOwnFiles) {
  const std::string archive = dir_.path() / "net.pt";
  torch::save(source_, archive);
  expect_loaded(archive);

  const c10::Dict<std::string, torch::Tensor> named;
  for (const auto& item : source_->named_parameters()) {
    named.insert("module." + item.key(), item.value());
  }
  const auto pickled = torch::pickle_save(named);
  expect_loaded(dir_.write("dict.pt", {pickled.begin(), pickled.end()}));
}

TEST_F(Weights, AScriptsCodeIsNotRun) {
  torch::jit::Module script("Script");
  script.register_parameter("weight", torch::ones(2), false);
  script.define(R"(
def __getstate__(self):
    return {"weight": self.weight}
def __setstate__(self, state: Dict[str, Tensor]):
    self.weight = state["weight"] * 100
)");
  const std::string archive = dir_.path() / "script.pt";
  script.save(archive);
  EXPECT_EQ(torch::jit::load(archive).attr("weight").toTensor().sum().item<int>(), 200);
  script.attr("weight").toTensor().zero_();
  load_weights(script, archive);
  EXPECT_EQ(script.attr("weight").toTensor().sum().item<int>(), 2);
}

TEST_F(Weights, ComeFromACheckpointByTheTrackedName) {
  const std::string best = source_file("tests/fixtures/checkpoint-v1/best-1");
  const torch::nn::Sequential net(torch::nn::Linear(2, 2), torch::nn::BatchNorm1d(2));
  EXPECT_THAT(error_from([&] { load_weights(net, best); }),
              testing::HasSubstr(R"(Pass {.prefix = "model/"})"));
  load_weights(net, best, {.prefix = "model/"});
  EXPECT_EQ(net->named_buffers()["1.num_batches_tracked"].item<int>(), 1);
}

TEST_F(Weights, MissingAndUnexpectedKeysAreErrorsOrAReport) {
  source_->register_buffer("extra", torch::ones(1));
  target_.register_buffer("own", torch::ones(1));
  export_weights(source_, file_);
  EXPECT_THAT(refusal(file_),
              testing::ContainsRegex("strict = false.*missing: 'own'\n  unexpected: 'extra'"));
  const auto report = load_weights(target_, file_, {.strict = false});
  EXPECT_THAT(report.missing, testing::ElementsAre("own"));
  EXPECT_THAT(report.unexpected, testing::ElementsAre("extra"));
  EXPECT_TRUE(near(target_.out->bias, source_->out->bias, 0));
  EXPECT_THAT(refusal(file_, {.strict = false, .prefix = "typo."}),
              testing::HasSubstr("nothing was loaded"));
}

TEST_F(Weights, WhatDoesNotFitIsNeverLoaded) {
  source_->hidden->bias.set_data(torch::ones(9));
  source_->hidden->weight.requires_grad_(false).set_data(torch::ones({8, 5}, torch::kChar));
  export_weights(source_, file_);
  EXPECT_THAT(refusal(file_, {.strict = false}),
              testing::ContainsRegex(
                  "'0.weight' is Char.*'0.bias' is Float .9. in the file and Float .8."));
}

TEST_F(Weights, ATiedWeightNeedsOneKeyAndNoTwoThatDiffer) {
  target_.register_parameter("tied", target_.out->bias);
  export_weights(source_, file_);
  expect_loaded(file_);
  source_->register_parameter("tied", torch::ones(2));
  export_weights(source_, file_);
  EXPECT_THAT(refusal(file_), testing::HasSubstr("differ in the file, but are tied"));
}

TEST_F(Weights, ABadFileIsRefusedWithItsNameAndTheCause) {
  using testing::ContainsRegex;
  export_weights(source_, file_);
  torch::save(source_, (dir_.path() / "net.pt").string());
  const std::string whole = read_file(file_);
  const std::string archive = read_file(dir_.path() / "net.pt");
  for (const auto& [content, cause] : std::map<std::string, std::string>{
           {"", "only 0 bytes"},
           {whole.substr(0, 20), "cut short"},
           {whole.substr(0, whole.size() - 1), "cut short"},
           {archive.substr(0, archive.size() / 2), "cut short"},
           {std::string(8, '\x7f') + "{}", "header would take"},
           {"<!DOCTYPE html>", "no safetensors file"},
           {"version https://git-lfs.github.com/spec/v1", "git lfs pull"}}) {
    EXPECT_THAT(refusal(dir_.write("bad.bin", content)), ContainsRegex("bad.bin.*" + cause));
  }
  const auto index = [&](const std::string& file) {
    return refusal(dir_.write("inner/INDEX.JSON", R"({"weight_map": {"none": ")" + file + "\"}}"));
  };
  EXPECT_THAT(index("../model.safetensors"), ContainsRegex("outside its folder"));
  EXPECT_THAT(index(file_), ContainsRegex("outside its folder"));
  EXPECT_THAT(index("absent"), ContainsRegex("inner/absent: No such file"));
  dir_.write("inner/part", whole);
  EXPECT_THAT(index("part"), ContainsRegex("'none' in part, which lacks it"));
  EXPECT_THAT(refusal(dir_.path() / "inner"), ContainsRegex("holds none of model.safetensors"));
  EXPECT_THROW(load_weights(target_, "/dev/zero"), ddplaunch::PermanentFailure);
}

TEST_F(Weights, AnExportThatFailsLeavesNothing) {
  EXPECT_THAT(error_from([&] { export_weights(source_, dir_.path() / "net.pt"); }),
              testing::HasSubstr(".safetensors"));
  dir_.write("model.safetensors/in the way", "");
  EXPECT_THAT(error_from([&] { export_weights(source_, file_); }),
              testing::HasSubstr("cannot write"));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(dir_.path()), {}), 1);
}

}  // namespace
