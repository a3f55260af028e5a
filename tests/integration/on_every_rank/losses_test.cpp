// Losses that are not a plain mean over each rank's samples, and code that sees their gradients.

#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/support/error_from.h"

namespace {

using torch::Tensor;

class Losses : public testing::TestWithParam<Mode> {
 protected:
  // `loss` gets the outputs, and whether they are only this rank's.
  template <class Loss>
  void expect_one_process(Loss loss) {
    for (const std::int64_t rows : {12, 7, 2}) {
      twins_.zero_grad();
      const Tensor all = twins_.batch(rows);
      const Tensor own = own_rows(all);
      ctx().backward(loss(twins_.net->forward(own), true), {.weight = own.size(0)});
      loss(twins_.alone->forward(all), false).backward();
      twins_.expect_same_gradients();
    }
  }

  ModeTwins twins_{GetParam()};
};
INSTANTIATE_TEST_SUITE_P(, Losses, every_mode(), name_of_mode);

Tensor contrastive(const Tensor& outputs, bool is_own) {
  const Tensor keys =
      is_own ? torch::cat(ctx().all_gather_with_grad(outputs.sin())) : outputs.sin();
  return outputs.mm(keys.t()).logsumexp(1).mean();
}

TEST_P(Losses, ContrastiveOverAllRanks) { expect_one_process(contrastive); }

TEST_P(Losses, ContrastiveUnderRecomputeAndWithAHook) {
  expect_one_process([](const Tensor& outputs, bool is_own) {
    outputs.register_hook([](const Tensor& gradient) { return gradient * 3; });
    return ddplaunch::recompute([is_own](const Tensor& y) { return contrastive(y, is_own); },
                                outputs);
  });
}

TEST_P(Losses, DiceOverAllRanks) {
  expect_one_process([](const Tensor& outputs, bool is_own) {
    const Tensor sums = torch::stack({outputs.sigmoid().sum(), outputs.square().sum()});
    if (!is_own) return sums[0] / (1 + sums[1]);
    const Tensor mean = ctx().all_reduce_with_grad(sums[1], ddplaunch::Op::kMean);
    return ctx().all_reduce_with_grad(sums[0]) / (1 + mean * ctx().world_size());
  });
}

TEST_P(Losses, WeightsMayBeFractions) {
  const Tensor all = twins_.batch(7);
  const Tensor weights = (torch::arange(7, all.options()) + 0.3) * 1e-3;
  const auto loss = [](const Tensor& outputs, const Tensor& of_samples) {
    return (outputs.square().sum(1) * of_samples).sum() / of_samples.sum();
  };
  for (const std::int64_t first : {0, 4}) {
    const Tensor own = own_rows(weights.slice(0, first, first + 4));
    ctx().backward(loss(twins_.net->forward(own_rows(all.slice(0, first, first + 4))), own),
                   {.weight = own.sum().item<double>(), .sync = first > 0});
  }
  loss(twins_.alone->forward(all), weights).backward();
  twins_.expect_same_gradients();
  for (const double bad : std::array<double, 3>{-1, NAN, 1e-30}) {
    EXPECT_THAT(error_from([&] { ctx().backward(all.sum(), {.weight = bad}); }),
                testing::HasSubstr("weight is"));
  }
}

TEST_P(Losses, AnExtraTermIsAddedAndNotAveraged) {
  for (const int way : {0, 1, 2}) {
    twins_.zero_grad();
    const Tensor real = twins_.batch(5);
    const Tensor fake = twins_.batch(5);
    const std::int64_t count = own_rows(real).size(0);
    ctx().backward(mean_loss(twins_.net->forward(own_rows(real))),
                   {.weight = count, .sync = way == 2, .extra_term = way == 1});
    ctx().backward(mean_loss(twins_.net->forward(own_rows(fake))),
                   {.weight = count, .extra_term = way != 1});
    (mean_loss(twins_.alone->forward(real)) + mean_loss(twins_.alone->forward(fake))).backward();
    twins_.expect_same_gradients();
  }
}

struct ClipGradient : torch::autograd::Function<ClipGradient> {
  static Tensor forward(torch::autograd::AutogradContext* /*node*/, const Tensor& x) {
    return x * 1;
  }
  static std::vector<Tensor> backward(torch::autograd::AutogradContext* /*node*/,
                                      const std::vector<Tensor>& gradients) {
    return {gradients[0].clamp(-0.05, 0.05)};
  }
};

// All ranks have the same samples, so it does not matter that hooks run before the sum.
TEST_P(Losses, HooksAndCustomFunctionsSeeTheLossesOwnGradient) {
  const auto clip = [](const Tensor& gradient) { return gradient.clamp(-0.05, 0.05); };
  auto scaler = ctx().loss_scaler();
  const Tensor all = twins_.batch(4);
  const auto expect_with = [&](bool is_scaled, const std::function<Tensor(Tensor)>& loss) {
    twins_.zero_grad();
    for (const bool sync : {false, true}) {
      const Tensor own = loss(twins_.net->forward(all));
      const ddplaunch::BackwardOptions options{.weight = 2 * ctx().rank() % 4 + (sync ? 1 : 0),
                                               .sync = sync};
      is_scaled ? scaler.backward(own, options) : ctx().backward(own, options);
    }
    loss(twins_.alone->forward(all)).backward();
    twins_.expect_same_gradients();
  };
  expect_with(false, [](const Tensor& y) { return mean_loss(ClipGradient::apply(y)); });
  for (const bool is_scaled : {false, true}) {
    expect_with(is_scaled, [&](const Tensor& y) { return y.register_hook(clip), mean_loss(y); });
  }
  for (const auto& model : {twins_.net, twins_.alone}) {
    model->parameters().back().register_hook(
        [](const Tensor& gradient) { return gradient / gradient.norm(); });
  }
  for (const bool is_scaled : {false, true}) expect_with(is_scaled, mean_loss);
  twins_.zero_grad();
  ctx().backward(mean_loss(twins_.net->forward(all)), {.weight = ctx().is_main() ? 1 : 0});
  mean_loss(twins_.alone->forward(all)).backward();
  twins_.expect_same_gradients();
}

TEST(LossesAlone, AHookThatClipsHidesNoOverflow) {
  Twins<Mlp> twins;
  auto scaler = ctx().loss_scaler({.initial_scale = 0x1p100});
  ddplaunch::SGD optimizer(twins.net.parameters(), 0.1);
  const Tensor outputs = twins.net.forward(five_wide(2));
  outputs.register_hook([](const Tensor& gradient) { return gradient.clamp(-1, 1); });
  scaler.backward(outputs.sum() * 0x1p40);
  EXPECT_FALSE(scaler.step(optimizer));
}

TEST(LossesAlone, AnInputsGradientHasOneScaleWithHooksAndWithout) {
  Twins<Mlp> twins;
  const Tensor x = five_wide(2);
  std::vector<Tensor> gradients;
  for (const bool has_hook : {false, true}) {
    const Tensor input = x.clone().requires_grad_();
    const Tensor outputs = twins.net.forward(input);
    if (has_hook) outputs.retain_grad();
    ctx().backward(outputs.sum());
    gradients.push_back(input.grad());
    EXPECT_TRUE(!has_hook || near(outputs.grad(), torch::ones_like(outputs), 0));
  }
  EXPECT_TRUE(near(gradients[1], gradients[0]));
}

TEST(LossesAlone, AParameterThatOnlyARankWithoutSamplesUsesGetsItsGradient) {
  Twins<Mlp> twins({.find_unused = true});
  const Tensor x = five_wide(2);
  const bool gives_keys = ctx().rank() == ctx().world_size() - 1;
  const Tensor keys = gives_keys ? twins.net.hidden(x) : twins.net.out->weight * 1;
  const Tensor gathered = ctx().all_gather_with_grad(keys).back();
  ctx().backward(mean_loss(gathered) + twins.net.out->weight.sum(),
                 {.weight = ctx().is_main() ? 1 : 0});
  (mean_loss(twins.alone.hidden(x)) + twins.alone.out->weight.sum()).backward();
  twins.expect_same_gradients();
}

// What programs of version 0.3 do with the integer that `weight` was.
TEST(LossesAlone, TheWeightStillActsAsANumber) {
  ddplaunch::BackwardOptions options{.weight = std::size_t{2}};
  options.weight += std::int64_t{3};
  ++options.weight;
  const std::int64_t count = options.weight;  // NOLINT(*-narrowing-conversions)
  EXPECT_TRUE(count == 6 && options.weight > 5 && options.weight * 2 == 12);
}

}  // namespace
