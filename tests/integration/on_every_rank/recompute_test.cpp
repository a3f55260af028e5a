#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/support/error_from.h"

namespace {

using ddplaunch::recompute;
using testing::HasSubstr;
using torch::Tensor;

// Runs its layers under recompute, unless it is part of the plain twin.
struct RecomputedImpl : torch::nn::Module {
  RecomputedImpl(const torch::nn::Sequential& its_layers, bool on)
      : layers(register_module("layers", its_layers)), is_on(on) {}

  Tensor forward(const Tensor& x) {
    const auto run = [this](const Tensor& input) { return layers->forward(input).tanh(); };
    return is_on ? recompute(run, x) : run(x);
  }

  torch::nn::Sequential layers;
  bool is_on;
};
TORCH_MODULE(Recomputed);

// ModeTwins builds the replicated model first, and the plain one second.
template <class Build>
ModeTwins::Build first_with_recompute(Build build) {
  return [build, is_first = true](Mode mode) mutable {
    return build(mode, std::exchange(is_first, false));
  };
}

class Recompute : public testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(, Recompute, every_mode(), name_of_mode);

TEST_P(Recompute, AroundOneBlockAroundSeveralAndInsideOne) {
  ModeTwins twins(GetParam(), first_with_recompute([](Mode mode, bool on) {
                    torch::nn::Sequential net(torch::nn::Linear(5, 7));
                    for (const int blocks : {1, 3}) {
                      torch::nn::Sequential inner;
                      for (int block = 0; block < blocks; ++block) {
                        add_block(inner, mode, Residual());
                      }
                      net->push_back(Recomputed(inner, on));
                    }
                    add_block(net, mode, Recomputed(torch::nn::Sequential(Residual()), on));
                    return net;
                  }));
  twins.expect_to_follow();
  twins.zero_grad();
  const auto all = twins.batch(9);
  twins.replicated_backward(all.slice(0, 0, 2), /*sync=*/false);
  twins.replicated_backward(all.slice(0, 2));
  mean_loss(twins.alone->forward(all)).backward();
  twins.expect_same_gradients();
}

TEST_P(Recompute, BatchStatisticsAreTakenOnceAndFromAllRanks) {
  ModeTwins twins(GetParam(), first_with_recompute([](Mode mode, bool on) {
                    torch::nn::Sequential inner(torch::nn::Linear(5, 7));
                    on ? inner->push_back(ddplaunch::SyncBatchNorm(ctx(), 7))
                       : inner->push_back(torch::nn::BatchNorm1d(7));
                    add_block(inner, mode, Residual());
                    return torch::nn::Sequential(Recomputed(inner, on));
                  }));
  twins.expect_to_follow(1e-8);
  for (const auto& buffer : twins.alone->named_buffers()) {
    EXPECT_TRUE(near(twins.net->named_buffers()[buffer.key()], *buffer, 1e-8)) << buffer.key();
  }
}

// Its buffer changes in forward, and the output depends on it, as with spectral normalization.
struct DriftingImpl : torch::nn::Module {
  // NOLINTNEXTLINE(readability-make-member-function-const): Sequential refuses a const one.
  Tensor forward(const Tensor& x) {
    factor.add_(torch::rand({}, ctx().shared_generator()).item<double>());
    return (x * factor).sin();
  }
  Tensor factor = register_buffer("factor", torch::ones({1}));
};
TORCH_MODULE(Drifting);

TEST(RecomputeAlone, GivesTheBitsOfAPlainRunWithDropoutAutocastAndBuffers) {
  std::vector<std::vector<Tensor>> results;
  for (const bool on : {false, true}) {
    ctx().seed(3);
    const torch::nn::Sequential layers(torch::nn::ReLU(torch::nn::ReLUOptions(/*inplace=*/true)),
                                       torch::nn::Linear(6, 6), torch::nn::BatchNorm1d(6),
                                       torch::nn::Dropout(0.5), Drifting());
    torch::nn::Sequential net(torch::nn::Linear(5, 6), Recomputed(layers, on),
                              torch::nn::Dropout(0.5));
    ctx().replicate(net);
    for (int step = 0; step < 2; ++step) {
      Tensor loss;
      {
        const auto casts =
            ctx().autocast(ctx().device().is_privateuseone() ? torch::kFloat : torch::kBFloat16);
        loss = mean_loss(net->forward(five_wide(8)).to(torch::kFloat));
      }
      if (step == 0) ctx().backward(loss, {.sync = false, .retain_graph = true});
      ctx().backward(loss);
    }
    auto& result = results.emplace_back(net->buffers());
    for (const auto& parameter : net->parameters()) result.push_back(parameter.grad());
    result.push_back(torch::rand({3}, ctx().device()));
    result.push_back(shared_randn({3}));
  }
  for (std::size_t index = 0; index < results[0].size(); ++index) {
    EXPECT_TRUE(near(results[1][index], results[0][index], 0)) << index;
  }
}

TEST(RecomputeAlone, FreesActivationsAndTakesSeveralTensors) {
  const Tensor x = shared_randn({4}).requires_grad_();
  const Tensor index = torch::tensor({2, 0}).to(ctx().device());
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> activation;
  int runs = 0;
  const auto function = [&](const Tensor& values, const Tensor& chosen, const Tensor& /*none*/) {
    ++runs;
    const Tensor hidden = values.exp();
    activation = hidden.storage().getWeakStorageImpl();
    const Tensor nested = recompute([](const Tensor& y) { return y.cos(); }, hidden);
    return std::tuple(nested.index_select(0, chosen), hidden.square().sum());
  };
  const auto gradient_of = [&](const std::tuple<Tensor, Tensor>& outputs) {
    return torch::autograd::grad({std::get<0>(outputs).sum() + std::get<1>(outputs)}, {x})[0];
  };
  const auto outputs = recompute(function, x, index, Tensor());
  EXPECT_TRUE(activation && activation->expired());
  const Tensor gradient = gradient_of(outputs);
  EXPECT_EQ(runs, 2);
  EXPECT_TRUE(near(gradient, gradient_of(function(x, index, {})), 0));
}

TEST(RecomputeAlone, WhatWouldMakeTheSecondRunDifferIsNamed) {
  const Tensor x = shared_randn({4}).requires_grad_();
  Tensor captured;
  int branch = 0;
  const auto failure_after = [&](const std::function<void(const Tensor& input)>& change) {
    captured = shared_randn({4});
    branch = 0;
    const Tensor input = x * 2;
    const Tensor output = recompute(
        [&](const Tensor& y) { return (branch == 0 ? y * captured : y.sin() * captured).exp(); },
        input);
    change(input);
    return error_from([&] { torch::autograd::grad({output.sum()}, {x}); });
  };
  Tensor kept;
  EXPECT_THAT(failure_after([&](const Tensor&) { captured += 1; }), HasSubstr("changed in place"));
  EXPECT_THAT(failure_after([](const Tensor& input) { input.add_(1); }),
              HasSubstr("an argument of"));
  EXPECT_THAT(failure_after([&](const Tensor&) { captured.reset(); }),
              HasSubstr("no longer exists"));
  const Tensor other = shared_randn({4});
  EXPECT_THAT(failure_after([&](const Tensor&) { kept = std::exchange(captured, other); }),
              HasSubstr("did not read in forward"));
  EXPECT_THAT(failure_after([&](const Tensor&) { branch = 1; }), HasSubstr("other work"));

  const Tensor spoiled = recompute([](const Tensor& y) { return y.exp().mul_(2); }, x);
  EXPECT_THAT(error_from([&] { torch::autograd::grad({spoiled.sum()}, {x}); }),
              HasSubstr("earlier values"));
  EXPECT_THAT(error_from([&] { recompute([](const Tensor& y) { return y * ctx().sum(1); }, x); }),
              HasSubstr("ctx.sum is called in a function"));
}

}  // namespace
