// State of the trainer's own, and state that changes during a run.

#include <torch/script.h>

#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/integration/on_every_rank/shared_dir.h"
#include "tests/support/error_from.h"

namespace {

using torch::Tensor;
using Update = ddplaunch::ElementwiseOptimizer::Update;

class State : public testing::TestWithParam<Mode> {
 protected:
  static Mode another_mode() { return GetParam() == Mode::kBoth ? Mode::kWhole : Mode::kBoth; }

  // Gives `resumed` the plain twin of `saved`.
  static void continue_as(ModeTwins& resumed, const ModeTwins& saved) {
    resumed.alone = saved.alone;
  }

  SharedDir dir_;
  ModeTwins twins_{GetParam()};
};
INSTANTIATE_TEST_SUITE_P(, State, every_mode(), name_of_mode);

TEST_P(State, TheRuleThatOnlyMatricesDecayHolds) {
  const auto groups_of = [](const torch::nn::Sequential& model) {
    std::array<std::vector<Tensor>, 2> kinds;
    for (const Tensor& weight : model->parameters()) {
      kinds.at(weight.dim() >= 2 ? 1 : 0).push_back(weight);
    }
    const auto decay = [](double rate) {
      return std::make_unique<torch::optim::AdamWOptions>(
          torch::optim::AdamWOptions(0.1).weight_decay(rate));
    };
    return std::vector<torch::optim::OptimizerParamGroup>{{kinds[0], decay(0)},
                                                          {kinds[1], decay(0.5)}};
  };
  ddplaunch::AdamW own(groups_of(twins_.net));
  torch::optim::AdamW plain(groups_of(twins_.alone));
  twins_.train(own, plain);
  twins_.expect_same_weights(1e-8);
}

TEST_P(State, TorchSaveWritesFullWeightsAndTorchLoadTakesThem) {
  const std::string file = dir_.path() / std::to_string(ctx().rank());
  torch::save(twins_.net, file);
  auto plain = three_blocks(Mode::kWhole);
  plain->to(torch::kDouble);
  torch::load(plain, file, torch::kCPU);
  EXPECT_TRUE(near(plain->parameters()[3], twins_.alone->parameters()[3], 0));

  twins_.net = three_blocks(GetParam());
  twins_.net->to(torch::kDouble);
  torch::load(twins_.net, file, torch::kCPU);
  ctx().replicate(twins_.net);
  twins_.expect_same_weights(0);
}

void lion(const Update& update) {
  const Tensor& momentum = update.state[0];
  const Tensor direction = (0.9 * momentum + 0.1 * update.gradient).tanh();
  update.parameter.sub_(direction, update.lr / static_cast<double>(update.step));
  momentum.lerp_(update.gradient, 0.3);
}

TEST_P(State, AnOptimizerOfOnesOwnAndAnAverageResumeInAnotherMode) {
  ddplaunch::ElementwiseOptimizer plain(twins_.alone->parameters(), 0.1, 1, lion);
  std::vector<Tensor> plain_average;
  for (const Tensor& weight : twins_.alone->parameters()) {
    plain_average.push_back(weight.detach().clone());
  }
  ModeTwins resumed(another_mode());
  continue_as(resumed, twins_);
  for (ModeTwins* twins : {&twins_, &resumed}) {
    ddplaunch::ElementwiseOptimizer own(twins->net->parameters(), twins == &resumed ? 7 : 0.1, 1,
                                        lion);
    ddplaunch::AveragedWeights average(twins->net);
    auto checkpoints = ctx().checkpoints(dir_.path());
    checkpoints.track("net", twins->net)
        .track("optimizer", own)
        .track("average", average)
        .restore();
    for (int step = 0; step < 2; ++step) {
      twins->train(own, plain, 1);
      average.update(0.75);
      for (std::size_t index = 0; index < plain_average.size(); ++index) {
        plain_average[index].lerp_(twins->alone->parameters()[index].detach(), 0.25);
      }
    }
    {
      const auto applied = average.apply();
      const auto own_average = join_each(twins->net->parameters(), plain_average);
      for (std::size_t index = 0; index < plain_average.size(); ++index) {
        EXPECT_TRUE(near(own_average[index].whole, plain_average[index], 1e-10));
      }
      EXPECT_THAT(error_from([&] { checkpoints.save(); }), testing::HasSubstr("is applied"));
    }
    twins->expect_same_weights();
    checkpoints.save();
    checkpoints.wait();
  }
}

// The first layer is frozen at first, and gets a group of its own at step 2.
template <class Optimizer>
void step_with_schedules(std::int64_t step, const torch::nn::Sequential& net, Optimizer& optimizer,
                         torch::optim::StepLR& by_step,
                         torch::optim::ReduceLROnPlateauScheduler& plateau) {
  optimizer.step();
  by_step.step();
  if (step < 2) plateau.step(static_cast<float>(step));
  if (step != 2) return;
  for (const Tensor& weight : net->ptr(0)->parameters()) weight.requires_grad_(true);
  optimizer.add_param_group(net->ptr(0)->parameters());
}

TEST_P(State, AddedGroupsAndSchedulersResume) {
  const auto all_but_first = [](const torch::nn::Sequential& net) {
    std::vector<Tensor> weights = net->parameters();
    for (const Tensor& weight : net->ptr(0)->parameters()) weight.requires_grad_(false);
    return std::vector(weights.begin() + 2, weights.end());
  };
  using Plateau = torch::optim::ReduceLROnPlateauScheduler;
  torch::optim::Adam plain(all_but_first(twins_.alone), 0.1);
  torch::optim::StepLR plain_by_step(plain, 2, 0.5);
  Plateau plain_plateau(plain, Plateau::min, 0.5, 0);
  std::int64_t step = 0;
  for (const std::int64_t end : {1, 4, 7}) {
    ModeTwins twins(end == 4 ? another_mode() : GetParam());
    if (end == 1) twins.net = twins_.net;
    continue_as(twins, twins_);
    ddplaunch::Adam own(all_but_first(twins.net), 0.1);
    torch::optim::StepLR by_step(own, 2, 0.5);
    Plateau plateau(own, Plateau::min, 0.5, 0);
    auto checkpoints = ctx().checkpoints(dir_.path());
    checkpoints.track("net", twins.net).track("optimizer", own);
    checkpoints.track("by step", by_step).track("plateau", plateau).restore();
    for (; step < end; ++step) {
      twins.zero_grad();
      twins.backward(7);
      step_with_schedules(step, twins.net, own, by_step, plateau);
      step_with_schedules(step, twins.alone, plain, plain_by_step, plain_plateau);
    }
    twins.expect_same_weights(1e-8);
    checkpoints.save();
    checkpoints.wait();
    if (end != 1) continue;
    own.add_param_group(twins.net->ptr(0)->parameters());
    checkpoints.restore();  // Going back takes the group away again.
    EXPECT_EQ(own.param_groups().size(), 1U);
  }
}

TEST_P(State, AModelIsFreedOnceNoRankHoldsIt) {
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> weights;
  std::unique_ptr<ddplaunch::AdamW> optimizer;
  torch::nn::Sequential kept_by_one{nullptr};
  for (int fold = 0; fold < 4; ++fold) {
    auto net = three_blocks(GetParam());
    ctx().replicate(net, {.split = split_for(GetParam())});
    optimizer = std::make_unique<ddplaunch::AdamW>(net->parameters());
    ctx().backward(mean_loss(net->forward(five_wide(2))));
    optimizer->step();
    ctx().step();
    weights.push_back(net->parameters()[3].storage().getWeakStorageImpl());
    if (fold == 1 && ctx().is_main()) kept_by_one = net;
  }
  EXPECT_TRUE(weights[0].expired() && weights[2].expired());
  EXPECT_FALSE(weights[1].expired() || weights[3].expired());
  twins_.expect_to_follow();
}

TEST(StateAlone, ATorchScriptModuleIsFreedToo) {
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> first;
  for (int fold = 0; fold < 2; ++fold) {
    torch::jit::Module script("Script");
    script.register_parameter("weight", torch::ones({3}).requires_grad_(), /*is_buffer=*/false);
    ctx().replicate(script);
    if (fold == 0) first = script.attr("weight").toTensor().storage().getWeakStorageImpl();
  }
  EXPECT_TRUE(first && first->expired());
}

TEST(StateAlone, ATiedWeightTakesOneStep) {
  const torch::nn::Linear layer(5, 5);
  torch::nn::Sequential net(layer, layer);
  ctx().replicate(net);
  ddplaunch::SGD sgd(net->parameters(), 0.1);
  ddplaunch::Adam adam(net->parameters(), 0.1);
  ctx().backward(mean_loss(net->forward(five_wide(3))));
  const Tensor before = layer->weight.detach().clone();
  sgd.step();
  adam.step();
  EXPECT_TRUE(near(before - layer->weight,
                   0.1 * (layer->weight.grad() + layer->weight.grad().sign()), 1e-3));
  EXPECT_EQ(adam.param_groups()[0].params().size(), 4U);
}

TEST(StateAlone, ExpandedBuffersAndOddStridesAreCopiedAndRestored) {
  const SharedDir dir;
  torch::nn::Module net;
  const Tensor odd = net.register_parameter("odd", torch::randn({3}).as_strided({3, 1}, {1, 7}));
  const Tensor offsets = net.register_buffer("offsets", torch::randn({3}).expand({4, 3}));
  ctx().replicate(net);
  ctx().backward(odd.sum());
  ctx().broadcast(offsets);
  EXPECT_TRUE(same_bits_on_all_ranks(odd) && same_bits_on_all_ranks(offsets));
  const Tensor saved = offsets.clone();
  auto checkpoints = ctx().checkpoints(dir.path());
  checkpoints.track("net", net).save();
  offsets[0].zero_();
  checkpoints.restore();
  EXPECT_TRUE(near(offsets, saved, 0));
}

TEST(StateAlone, WhatHasGrownComesBackAtItsSize) {
  const SharedDir dir;
  const auto table_for = [](std::int64_t length) { return torch::arange(length, ctx().device()); };
  for (const bool resumes : {false, true}) {
    Mlp net;
    const Tensor table = net.register_buffer("positions", torch::arange(2));
    const Tensor count = net.register_buffer("count", torch::zeros({}));
    Tensor history = torch::zeros({0});
    ctx().replicate(net);
    auto checkpoints = ctx().checkpoints(dir.path());
    checkpoints.track("net", net).track("history", history).restore();
    if (!resumes) {
      table.set_data(table_for(2 + 3 * ctx().rank()));
      history = torch::ones({4});
      count.fill_(ctx().rank() + 5);
      ctx().backward(mean_loss(net.forward(five_wide(2))));
      checkpoints.save();
    }
    EXPECT_TRUE(near(table, table_for(2 + 3 * ctx().rank()), 0));
    EXPECT_TRUE(near(history, torch::ones({4}), 0));
    EXPECT_EQ(count.item<int>(), 5);
    checkpoints.wait();
  }
}

TEST(StateAlone, AutocastSeesWeightsThatWereLoaded) {
  const SharedDir dir;
  torch::nn::Linear net(5, 4);
  ctx().replicate(net, {.move = ctx().device().is_cuda()});
  const Tensor x = five_wide(2).to(net->weight.device());
  auto checkpoints = ctx().checkpoints(dir.path());
  checkpoints.track("net", net).save_if_best(1, ddplaunch::Best::kMin);
  const auto file = dir.path() / c10::str(ctx().rank(), ".safetensors");
  ddplaunch::export_weights(net, file);
  const auto casts =
      ctx().autocast(ctx().device().is_privateuseone() ? torch::kFloat : torch::kBFloat16);
  const Tensor best = net(x).detach();
  for (const bool from_file : {false, true}) {
    net->weight.detach().zero_();
    ctx().step();
    EXPECT_FALSE(net(x).equal(best));
    from_file ? void(ddplaunch::load_weights(net, file)) : void(checkpoints.restore_best());
    EXPECT_TRUE(near(net(x), best, 0));
  }
}

template <class Optimizer>
void expect_sparse_nesterov_to_resume() {
  const SharedDir dir;
  std::vector<Tensor> results;
  for (const bool resumes : {false, true}) {
    torch::nn::Embedding table(torch::nn::EmbeddingOptions(9, 2).sparse(true));
    ctx().replicate(table);
    Optimizer optimizer(table->parameters(),
                        torch::optim::SGDOptions(0.1).momentum(0.9).nesterov(true));
    auto checkpoints = ctx().checkpoints(dir.path());
    checkpoints.track("table", table).track("optimizer", optimizer).restore();
    for (int step = resumes ? 2 : 0; step < 4; ++step) {
      optimizer.zero_grad();
      ctx().backward(mean_loss(table(torch::tensor({step, ctx().rank()}).to(ctx().device()))));
      optimizer.step();
      if (step == 1) checkpoints.save();
    }
    checkpoints.wait();
    results.push_back(table->weight);
  }
  EXPECT_TRUE(near(results[1], results[0], 0));
}

TEST(StateAlone, SparseNesterovMomentumResumes) {
  expect_sparse_nesterov_to_resume<ddplaunch::SGD>();
  expect_sparse_nesterov_to_resume<torch::optim::SGD>();
}

TEST(StateAlone, SparseGradientsTakeTheDenseMomentumOfAnOldCheckpoint) {
  torch::nn::Embedding table(torch::nn::EmbeddingOptions(3, 2).sparse(true));
  ctx().replicate(table);
  ddplaunch::SGD optimizer(table->parameters(),
                           torch::optim::SGDOptions(1).momentum(0.5).nesterov(true));
  auto state = std::make_unique<torch::optim::SGDParamState>();
  state->momentum_buffer(torch::ones_like(table->weight));
  optimizer.state()[table->weight.unsafeGetTensorImpl()] = std::move(state);
  const Tensor before = table->weight.detach().clone();
  ctx().backward(table(torch::tensor({0}).to(ctx().device())).sum());
  optimizer.step();
  EXPECT_TRUE(near((before - table->weight).select(1, 0), torch::tensor({1.75, 0.25, 0.25})));
}

}  // namespace
