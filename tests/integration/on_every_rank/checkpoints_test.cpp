// What can be tracked, and how it comes back. resume_test.cpp has whole jobs.

#include <torch/script.h>

#include <numeric>
#include <random>

#include "tests/integration/on_every_rank/shared_dir.h"
#include "tests/integration/on_every_rank/twins.h"
#include "tests/support/error_from.h"

namespace {

using ddplaunch::Best;
using testing::AllOf;
using testing::HasSubstr;

template <class State>
concept CanTrack =
    requires(ddplaunch::Checkpoints handle) { handle.track("", std::declval<State>()); };
static_assert(CanTrack<int&> && CanTrack<torch::Tensor&> && CanTrack<torch::nn::Linear&> &&
              CanTrack<const std::shared_ptr<Mlp>&> && CanTrack<ddplaunch::SGD&>);
static_assert(!CanTrack<int> && !CanTrack<double> && !CanTrack<torch::Tensor> &&
              !CanTrack<std::string> && !CanTrack<torch::nn::Linear> && !CanTrack<Mlp> &&
              !CanTrack<const Mlp> && !CanTrack<std::shared_ptr<Mlp>> && !CanTrack<ddplaunch::SGD>);
static_assert(!std::is_copy_constructible_v<ddplaunch::Checkpoints>);

class Checkpoints : public testing::Test {
 protected:
  ddplaunch::Checkpoints& reopen() {
    if (handle_) handle_->wait();
    handle_.reset();
    handle_ = std::make_unique<ddplaunch::Checkpoints>(ctx().checkpoints(dir_.path()));
    return *handle_;
  }

  void TearDown() override {
    if (handle_) handle_->wait();
  }

  static void train(Mlp& net, torch::optim::Optimizer& optimizer, int steps) {
    for (int step = 0; step < steps; ++step) {
      optimizer.zero_grad();
      ctx().backward(mean_loss(net.forward(torch::randn({3, 5}).to(ctx().device()))));
      optimizer.step();
    }
  }

  static torch::Tensor flat(const torch::nn::Module& net) {
    return torch::nn::utils::parameters_to_vector(net.parameters()).detach();
  }

  // `make` gets the parameters, and whether it is making the optimizer that is to be restored.
  template <class Make>
  void expect_exact_resume(Make make) {
    const SharedDir dir;
    torch::Tensor expected;
    for (const bool resumes : {false, true}) {
      Mlp net;
      ctx().replicate(net);
      auto optimizer = make(net.parameters(), resumes);
      auto checkpoints = ctx().checkpoints(dir.path());
      EXPECT_EQ(checkpoints.track("net", net).track("optimizer", optimizer).restore(), resumes);
      if (!resumes) {
        train(net, optimizer, 3);
        checkpoints.save();
      }
      train(net, optimizer, 3);  // While the save is being written.
      if (resumes) {
        EXPECT_TRUE(near(flat(net), expected, 0));
      }
      expected = flat(net);
      checkpoints.wait();
    }
  }

  SharedDir dir_;
  std::unique_ptr<ddplaunch::Checkpoints> handle_;
};

TEST_F(Checkpoints, EveryKnownOptimizerResumesWithItsOptions) {
  namespace optim = torch::optim;
  expect_exact_resume([](const auto& weights, bool fresh) {
    return ddplaunch::Adam(
        weights,
        fresh ? optim::AdamOptions()
              : optim::AdamOptions(0.1).amsgrad(true).betas({0.5, 0.6}).eps(0.1).weight_decay(0.2));
  });
  expect_exact_resume([](const auto& weights, bool fresh) {
    return optim::SGD(
        weights, fresh ? optim::SGDOptions(1)
                       : optim::SGDOptions(0.1).momentum(0.5).nesterov(true).weight_decay(0.1));
  });
  expect_exact_resume([](const auto& weights, bool fresh) {
    return optim::RMSprop(
        weights, fresh ? optim::RMSpropOptions()
                       : optim::RMSpropOptions(0.1).alpha(0.5).momentum(0.5).centered(true));
  });
  expect_exact_resume([](const auto& weights, bool fresh) {
    return optim::Adagrad(
        weights, fresh ? optim::AdagradOptions()
                       : optim::AdagradOptions(0.1).lr_decay(0.5).initial_accumulator_value(1));
  });
}

TEST_F(Checkpoints, OptimizerStateGoesByNameAndNotByPosition) {
  expect_exact_resume([](const std::vector<torch::Tensor>& weights, bool reordered) {
    const auto group = [&](int first, int second, double rate) {
      return torch::optim::OptimizerParamGroup({weights[first], weights[second]},
                                               std::make_unique<torch::optim::AdamWOptions>(rate));
    };
    return reordered ? ddplaunch::AdamW({group(3, 2, 1), group(1, 0, 1)})
                     : ddplaunch::AdamW({group(0, 1, 0.1), group(2, 3, 0.01)});
  });
}

TEST_F(Checkpoints, GoingBackDropsStateThatCameLater) {
  Mlp net;
  ctx().replicate(net);
  ddplaunch::AdamW optimizer(net.parameters(), 0.1);
  reopen().track("net", net).track("optimizer", optimizer).save();
  train(net, optimizer, 2);
  const auto expected = flat(net);
  EXPECT_TRUE(handle_->restore());
  EXPECT_TRUE(optimizer.state().empty());
  train(net, optimizer, 2);
  EXPECT_TRUE(near(flat(net), expected, 0));
}

TEST_F(Checkpoints, ValuesComeBackWithEveryBit) {
  auto columns = shared_randn({3, 4}).t();
  auto flags = torch::tensor({true, false});
  auto empty = torch::ones({0, 2}, torch::kHalf);
  auto large = std::numeric_limits<std::uint64_t>::max() - 1;
  double not_a_number = std::nan("");
  float third = 1.F / 3;
  bool yes = true;
  std::string text("a\0\xff", 3);
  std::mt19937 engine(ctx().rank());
  auto own = torch::full({ctx().rank() + 1}, ctx().rank(), ctx().device());
  auto& checkpoints = reopen();
  checkpoints.track("columns", columns)
      .track("flags", flags)
      .track("empty", empty)
      .track("large", large);
  checkpoints.track("nan", not_a_number)
      .track("a third", third)
      .track("oui, tr\u00e8s", yes)
      .track("text", text);
  checkpoints.track_per_rank("own", own)
      .track_per_rank(
          "engine", [&] { return c10::str(engine); },
          [&](const std::string& saved) { std::istringstream(saved) >> engine; });
  columns = columns + 1;  // It is the variable that is tracked.
  const auto expected = columns.clone();
  checkpoints.save();

  const void* memory = columns.zero_().data_ptr();
  flags.logical_not_();
  own.fill_(-1);
  std::tie(large, not_a_number, third, yes, text) =
      std::tuple(0, 0, 0, false, "longer than it was");
  const auto draw = engine();
  EXPECT_TRUE(checkpoints.restore());
  EXPECT_TRUE(near(columns, expected, 0));
  EXPECT_EQ(columns.data_ptr(), memory);
  EXPECT_TRUE(flags.equal(torch::tensor({true, false})));
  EXPECT_EQ(own.min().item<int>(), ctx().rank());
  EXPECT_TRUE(std::isnan(not_a_number));
  EXPECT_EQ(std::tie(large, third, yes, text),
            std::tuple(std::numeric_limits<std::uint64_t>::max() - 1, 1.F / 3, true,
                       std::string("a\0\xff", 3)));
  EXPECT_EQ(engine(), draw);
}

TEST_F(Checkpoints, AValueThatDiffersBetweenRanksGetsAWarning) {
  int count = ctx().rank();
  reopen().track("count", count);
  testing::internal::CaptureStderr();
  handle_->save();
  handle_->restore();
  EXPECT_EQ(testing::internal::GetCapturedStderr().find("'count' differs") != std::string::npos,
            ctx().is_main() && ctx().world_size() > 1);
  EXPECT_EQ(count, 0);
}

TEST_F(Checkpoints, EachRankGetsItsOwnLocalBuffersBack) {
  Layers net;
  net.register_buffer("count", torch::zeros(1));
  ctx().replicate(net, {.buffers = ddplaunch::Buffers::kLocal});
  net.buffers()[0].fill_(ctx().rank() + 1);
  reopen().track("net", net).save();
  net.buffers()[0].zero_();
  handle_->restore();
  EXPECT_EQ(net.buffers()[0].item<int>(), ctx().rank() + 1);
}

TEST_F(Checkpoints, TheRanksShareTheWriting) {
  Layers net;
  for (int layer = 0; layer < 12; ++layer) net.add(torch::nn::Linear(100, 100));
  ctx().replicate(net);
  reopen().track("net", net).save();
  handle_->wait();
  const auto file = dir_.path() /
                    c10::str("step-", std::setw(8), std::setfill('0'), ctx().steps()) /
                    c10::str("shared-0000", ctx().rank(), ".safetensors");
  EXPECT_NEAR(static_cast<double>(file_size(file)), 12. * 40'400 / ctx().world_size(), 15'000);
}

TEST_F(Checkpoints, AScriptModuleIsTrackedLikeAnyOther) {
  torch::jit::Module script("Script");
  script.register_parameter("weight", torch::ones(3).requires_grad_(), false);
  script.register_buffer("count", torch::ones(1));
  reopen().track("script", script).save();
  script.setattr("count", torch::zeros(1));
  script.attr("weight").toTensor().detach().zero_();
  handle_->restore();
  EXPECT_EQ(script.attr("count").toTensor().item<int>() +
                script.attr("weight").toTensor().sum().item<int>(),
            4);
}

TEST_F(Checkpoints, SparseMomentumIsSavedDense) {
  torch::nn::Embedding table(torch::nn::EmbeddingOptions(5, 2).sparse(true));
  ctx().replicate(table);
  torch::optim::SGD optimizer(table->parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
  const auto step = [&](std::int64_t row) {
    optimizer.zero_grad();
    ctx().backward(table(torch::tensor({row}).to(ctx().device())).square().sum());
    optimizer.step();
    return flat(*table);
  };
  step(1);
  reopen().track("table", table).track("optimizer", optimizer).save();
  const auto expected = step(3);
  handle_->restore();
  EXPECT_TRUE(near(step(3), expected));
}

TEST_F(Checkpoints, WhatCannotBeSavedIsRefusedAtOnce) {
  auto& checkpoints = reopen();
  const auto refusal = [&](const char* name, auto& state) {
    return error_from([&] { checkpoints.track(name, state); });
  };
  Mlp net;
  ddplaunch::AdamW early(net.parameters());
  EXPECT_THAT(refusal("early", early),
              AllOf(HasSubstr("cannot track 'early'"), HasSubstr("Track the module before")));
  checkpoints.track("net", net);
  torch::optim::LBFGS unknown(net.parameters());
  EXPECT_THAT(refusal("unknown", unknown), HasSubstr("its class is torch::optim::LBFGS"));
  for (auto [tensor, why] : std::vector<std::pair<torch::Tensor, std::string>>{
           {{}, "undefined"},
           {torch::ones(2).to_sparse(), "not dense"},
           {torch::ones(2, torch::kComplexDouble), "ComplexDouble"},
           {torch::ones(2, torch::kMeta), "meta"}}) {
    EXPECT_THAT(refusal("tensor", tensor), HasSubstr(why));
  }
  torch::nn::Linear null = nullptr;
  EXPECT_THAT(refusal("null", null), HasSubstr("null"));
  EXPECT_THAT(refusal("net", net), HasSubstr("taken"));
  for (const char* name : {"", "a/b", "ddplaunch"}) {
    EXPECT_THAT(refusal(name, net), HasSubstr("a name is"));
  }
  EXPECT_THAT(error_from([&] { std::ignore = ctx().checkpoints(dir_.path(), {.keep = 0}); }),
              HasSubstr("keep at least 1"));
  EXPECT_THAT(error_from([&] { ctx().checkpoints(dir_.path(), {.read_only = true}).save(); }),
              HasSubstr("read_only"));
}

TEST_F(Checkpoints, AMismatchIsListedBeforeAnythingChanges) {
  Mlp saved;
  saved.register_buffer("old", torch::ones(1));
  torch::optim::Adam adam(saved.parameters());
  int count = 1;
  reopen().track("count", count).track("net", saved).track("optimizer", adam).save();

  Mlp net;
  net.register_buffer("new", torch::ones(1));
  net.out->to(torch::kDouble);
  net.hidden->bias.set_data(torch::ones(9));
  torch::optim::AdamW adamw(net.parameters());
  count = 2;
  const auto before = net.hidden->weight.clone();
  reopen().track("count", count).track("net", net).track("optimizer", adamw).track("more", count);
  EXPECT_THAT(error_from([&] { handle_->restore(); }),
              AllOf(HasSubstr("'net/new' is not in the checkpoint"),
                    HasSubstr("'net/old' is only in the checkpoint"),
                    HasSubstr("'net/0.bias' is Float [8] in the checkpoint and Float [9] here"),
                    HasSubstr("and Double [2, 8] here"),
                    HasSubstr("is Adam in the checkpoint and AdamW here"),
                    HasSubstr("'more' is not in the checkpoint")));
  EXPECT_EQ(count, 2);
  EXPECT_TRUE(net.hidden->weight.equal(before));

  EXPECT_TRUE(reopen().track("count", count).restore());
  EXPECT_THAT(error_from([&] { handle_->track("net", saved); }), HasSubstr("after restore()"));
}

TEST_F(Checkpoints, TheBestIsAgreedOnKeptAndRemembered) {
  torch::nn::Linear net(1, 1);
  int untouched = 0;
  const auto offer = [&](double value, Best goal = Best::kMin) {
    ctx().step();
    net->bias.detach().fill_(value);
    // The ranks' mean is `value`.
    return handle_->save_if_best(value + 10 * (ctx().rank() - (ctx().world_size() - 1) / 2.), goal);
  };
  EXPECT_FALSE(reopen().track("net", net).track("untouched", untouched).restore_best());
  EXPECT_FALSE(offer(std::nan("")));
  EXPECT_TRUE(offer(5));
  EXPECT_TRUE(offer(3));
  EXPECT_FALSE(offer(3));
  EXPECT_FALSE(handle_->save_if_best(ctx().is_main() ? std::nan("") : 0, Best::kMin));

  EXPECT_FALSE(reopen().track("net", net).track("untouched", untouched).restore());
  EXPECT_FALSE(offer(4));
  EXPECT_THAT(error_from([&] { offer(9, Best::kMax); }), HasSubstr("is the lowest value"));
  untouched = 1;
  const auto steps = ctx().steps();
  EXPECT_TRUE(handle_->restore_best());
  EXPECT_EQ(std::tuple(net->bias.item<double>(), untouched, ctx().steps()),
            std::tuple(3, 1, steps));
  EXPECT_TRUE(exists(dir_.path() / "best-2") && !exists(dir_.path() / "best-1"));
}

TEST_F(Checkpoints, StepsThatAreTakenAgainGetTheSameVerdicts) {
  torch::nn::Linear net(1, 1);
  const auto verdicts = [&] {
    std::string answers;
    for (const double value : {1, 4, 3, 6, 5}) {
      ctx().step();
      answers += handle_->save_if_best(value, Best::kMax) ? 'y' : 'n';
    }
    return answers;
  };
  reopen().track("net", net).save_if_best(2, Best::kMax);
  handle_->save();
  EXPECT_EQ(verdicts(), "nynyn");
  reopen().track("net", net).restore();
  EXPECT_EQ(verdicts(), "nynyn");
  EXPECT_TRUE(exists(dir_.path() / "best-3"));
}

// Runs `loop` whole, saving at each place in turn, and then again from that checkpoint.
template <class Loop>
void expect_to_resume_anywhere(Loop loop) {
  for (int place = 0, places = 1; place < places; ++place) {
    const SharedDir dir;
    std::vector<std::string> traces;
    for (const bool resumes : {false, true}) {
      auto loader =
          ctx().loader(torch::arange(7), torch::arange(7),
                       {.global_batch_size = 3, .shuffle = true, .seed = 1, .workers = place % 2});
      auto checkpoints = ctx().checkpoints(dir.path());
      std::string trace;
      checkpoints.track("loader", loader).track_per_rank("trace", trace).restore();
      int passed = 0;
      loop(
          loader, [&](const auto& seen) { trace += c10::str(seen, ' '); },
          [&] {
            if (!resumes && passed++ == place) checkpoints.save();
          });
      checkpoints.wait();
      places = std::max(places, passed);
      traces.push_back(trace);
    }
    EXPECT_EQ(traces[0], traces[1]) << place;
  }
}

TEST_F(Checkpoints, ALoaderResumesInEveryShapeOfLoop) {
  const auto sum = [](const auto& batch) { return batch.target.exp2().sum().item(); };
  expect_to_resume_anywhere([&](auto& loader, auto note, auto may_save) {
    for (const auto epoch : loader.epochs(2)) {
      for (int pass = 0; pass < 2; ++pass) {
        for (auto& batch : loader) {
          note(sum(batch));
          may_save();
        }
      }
      note(epoch);
      may_save();
    }
  });
  expect_to_resume_anywhere([&](auto& loader, auto note, auto may_save) {
    for ([[maybe_unused]] const auto epoch : loader.epochs(3)) {
      note(sum(*loader.begin()));  // A pass that is left early.
      may_save();
    }
  });
  expect_to_resume_anywhere([&](auto& loader, auto note, auto may_save) {
    for (auto batch = loader.begin(); batch != loader.end();) {
      note(sum(*batch));
      if (++batch != loader.end()) may_save();  // With the next batch fetched, and not yet used.
    }
  });
}

TEST_F(Checkpoints, TheDataMayChangeOnlyBetweenEpochs) {
  const auto make = [](std::int64_t samples) {
    return ctx().loader(torch::arange(samples), torch::arange(samples), {.global_batch_size = 3});
  };
  auto loader = make(6);
  auto grown = make(9);
  reopen().track("loader", loader);
  for ([[maybe_unused]] const auto& batch : loader) handle_->save();
  EXPECT_THAT(error_from([&] { reopen().track("loader", grown).restore(); }),
              HasSubstr("amid an epoch of 6 samples in the checkpoint, and has 9"));
  reopen().track("loader", loader).restore();
  for ([[maybe_unused]] const auto& batch : loader) {
    ADD_FAILURE() << "That epoch had no batch left.";
  }
  handle_->save();
  reopen().track("loader", grown).restore();
  EXPECT_EQ(*grown.epochs(5).begin(), 1);
}

TEST_F(Checkpoints, ARestoreAmidALoopTakesItBack) {
  auto loader =
      ctx().loader(torch::arange(9), torch::arange(9), {.global_batch_size = 3, .workers = 1});
  reopen().track("loader", loader);
  std::string trace;
  for (const auto epoch : loader.epochs(2)) {
    for (auto& batch : loader) {
      trace += c10::str(epoch, ctx().sum(batch.target.sum().item<int>()) / 9, ' ');
      if (trace == "00 01 ") handle_->save();
      if (trace == "00 01 02 10 ") handle_->restore();
    }
  }
  EXPECT_EQ(trace, "00 01 02 10 02 10 11 12 ");
}

}  // namespace
