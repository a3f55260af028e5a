// What ctx.backward adds to .grad(), against one process with the whole batch.

#include "tests/integration/on_every_rank/twins.h"
#include "tests/support/error_from.h"

namespace {

using testing::HasSubstr;

TEST(Gradients, EvenUnevenAndEmptySlices) {
  Twins<Mlp> twins;
  for (const std::int64_t rows : {2, 6, 7, 1, 24}) {
    twins.zero_grad();
    twins.backward(five_wide(rows));
    twins.expect_same_gradients();
  }
}

TEST(Gradients, ABucketForEachParameter) {
  Twins<Mlp>({.bucket_bytes = 1}).expect_to_follow(five_wide);
}

TEST(Gradients, AreViewsOfOneBucketThatBothZeroGradsAccept) {
  Twins<Mlp> twins;
  torch::optim::SGD optimizer(twins.net.parameters(), 0.1);
  for (const bool set_to_none : {false, false, true, false}) {
    twins.backward(five_wide(7));
    twins.expect_same_gradients();
    // Shared memory needs no bucket.
    const char* backend = std::getenv("DDPLAUNCH_BACKEND");
    if ((backend != nullptr && backend == std::string("gloo")) || !ctx().device().is_cpu()) {
      EXPECT_TRUE(twins.net.hidden->weight.grad().is_alias_of(twins.net.out->bias.grad()));
    }
    optimizer.zero_grad(set_to_none);
    twins.alone.zero_grad();
  }
}

TEST(Gradients, AddToWhatIsThere) {
  Twins<Mlp> twins;
  for (const std::int64_t rows : {7, 1, 5}) {
    twins.backward(five_wide(rows));
    twins.expect_same_gradients();
  }
}

TEST(Gradients, AccumulateUnequalMicroBatches) {
  Twins<Mlp> twins;
  // No zero_grad, so each round also adds to the last. Some ranks' first or last slice is empty.
  for (const auto& sizes :
       std::vector<std::vector<std::int64_t>>{{7, 3, 5}, {1, 8}, {9, 1}, {1, 1}}) {
    std::vector<torch::Tensor> batches;
    for (const std::int64_t rows : sizes) {
      batches.push_back(five_wide(rows));
      twins.replicated_backward(batches.back(), /*sync=*/batches.size() == sizes.size());
    }
    mean_loss(twins.alone.forward(torch::cat(batches))).backward();
    twins.expect_same_gradients();
  }
}

TEST(Gradients, RanksMayAccumulateDifferentNumbersOfTimes) {
  Twins<Mlp> twins;
  const auto batch = five_wide(8);
  const auto rows = own_rows(batch).split(1);
  for (std::size_t row = 0; row < rows.size(); ++row) {
    ctx().backward(mean_loss(twins.net.forward(rows[row])), {.sync = row + 1 == rows.size()});
  }
  mean_loss(twins.alone.forward(batch)).backward();
  twins.expect_same_gradients();
}

TEST(Gradients, ZeroGradDiscardsWhatWasAccumulated) {
  Twins<Mlp> twins;
  for (const bool set_to_none : {true, false}) {
    twins.backward(five_wide(4));
    twins.replicated_backward(five_wide(9), /*sync=*/false);
    twins.zero_grad(set_to_none);
    twins.backward(five_wide(5));
    twins.expect_same_gradients();
  }
}

TEST(Gradients, WeightZeroAddsZerosWhateverTheLoss) {
  Twins<Mlp> twins;
  const auto batch = five_wide(3);
  const auto loss = mean_loss(twins.net.forward(batch));
  ctx().backward(ctx().is_main() ? loss : loss * NAN, {.weight = ctx().is_main() ? 3 : 0});
  mean_loss(twins.alone.forward(batch)).backward();
  twins.expect_same_gradients();

  ctx().backward(mean_loss(twins.net.forward(batch)) * NAN, {.weight = 0});
  twins.expect_same_gradients();
}

TEST(Gradients, ARankWithNoSamplesMaySkipForward) {
  Twins<Mlp> twins;
  const auto batch = five_wide(3);
  const bool has_samples = ctx().rank() == ctx().world_size() - 1;
  for (int step = 0; step < 2; ++step) {
    ctx().backward(has_samples ? mean_loss(twins.net.forward(batch)) : torch::zeros({}),
                   {.weight = has_samples ? 3 : 0});
    mean_loss(twins.alone.forward(batch)).backward();
    twins.expect_same_gradients();
  }
}

TEST(Gradients, TwoForwardsBeforeOneBackward) {
  Twins<Mlp> twins;
  const auto first = five_wide(7);
  const auto second = five_wide(7);
  const auto output = twins.net.forward(own_rows(first)) * twins.net.forward(own_rows(second));
  ctx().backward(mean_loss(output), {.weight = output.size(0)});
  mean_loss(twins.alone.forward(first) * twins.alone.forward(second)).backward();
  twins.expect_same_gradients();
}

TEST(Gradients, TwoBackwardsThroughOneGraph) {
  Twins<Mlp> twins;
  const auto batch = five_wide(7);
  const auto output = twins.net.forward(own_rows(batch));
  ctx().backward(mean_loss(output), {.weight = output.size(0), .retain_graph = true});
  ctx().backward(output.mean(), {.weight = output.size(0)});
  (mean_loss(twins.alone.forward(batch)) + twins.alone.forward(batch).mean()).backward();
  twins.expect_same_gradients();
}

TEST(Gradients, APenaltyOnTheInputsGradient) {
  Twins<Mlp> twins;
  const auto penalty = [](Mlp& net, const torch::Tensor& rows) {
    const auto x = rows.clone().requires_grad_();
    const auto output = net.forward(x);
    return mean_loss(torch::autograd::grad({output.sum()}, {x}, {}, true, true)[0]) + output.mean();
  };
  const auto batch = five_wide(7);
  ctx().backward(penalty(twins.net, own_rows(batch)), {.weight = own_rows(batch).size(0)});
  penalty(twins.alone, batch).backward();
  twins.expect_same_gradients();
  ctx().step();
}

TEST(Gradients, OneRankMayEvaluateAndProbeAlone) {
  Twins<Mlp> twins;
  for (int step = 0; step < 2; ++step) {
    const auto batch = five_wide(7);
    if (ctx().is_main()) {
      twins.net.forward(batch);                   // A graph that is never run.
      twins.net.forward(batch).sum().backward();  // A gradient that is never stepped on.
    }
    twins.zero_grad(/*set_to_none=*/step == 0);
    twins.backward(batch);
    twins.expect_same_gradients();
  }
}

TEST(Gradients, ClippingUsesTheGlobalNorm) {
  Twins<Mlp> twins;
  twins.backward(five_wide(7));
  for (const double max : {100.0, 0.05}) {
    const double expected = torch::nn::utils::clip_grad_norm_(twins.alone.parameters(), max);
    EXPECT_GT(expected, 0.05);
    EXPECT_NEAR(ctx().clip_grad_norm(twins.net.parameters(), max), expected, 1e-6);
    twins.expect_same_gradients();
  }
}

TEST(Gradients, TrainingStaysInStepWithOneProcess) {
  Twins<Mlp> twins;
  ddplaunch::AdamW optimizer(twins.net.parameters(), torch::optim::AdamWOptions(1e-2));
  torch::optim::AdamW reference(twins.alone.parameters(), torch::optim::AdamWOptions(1e-2));
  for (int step = 0; step < 30; ++step) {
    twins.zero_grad();
    twins.backward(five_wide(1 + step % 9));
    optimizer.step();
    reference.step();
    ctx().step();
  }
  const auto weights = torch::nn::utils::parameters_to_vector(twins.net.parameters());
  EXPECT_TRUE(
      near(weights, torch::nn::utils::parameters_to_vector(twins.alone.parameters()), 1e-5));
  EXPECT_TRUE(same_bits_on_all_ranks(weights));
}

TEST(Gradients, BadArgumentsAreRefusedAndSpoilNothing) {
  Twins<Mlp> twins;
  const auto output = twins.net.forward(five_wide(3));
  EXPECT_THAT(error_from([&] { ctx().backward(output); }), HasSubstr("has 6 values"));
  EXPECT_THAT(error_from([&] { ctx().backward(output.sum(), {.weight = -1}); }),
              HasSubstr("is -1"));
  EXPECT_THAT(error_from([&] { ctx().replicate(twins.net.out); }), HasSubstr("replicated already"));
  twins.expect_to_follow(five_wide);
}

}  // namespace
