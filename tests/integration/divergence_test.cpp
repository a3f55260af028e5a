// Each mistake must stop the job, and name the rank, the parameter and the fix.

#include <gmock/gmock.h>

#include "tests/integration/scenario_job.h"

namespace {

TEST(Divergence, ModelsThatDiffer) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"shape",
       "rank 2 has parameter 'body.weight' (Float [5, 3], trainable) where rank 0 has parameter "
       "'body.weight' (Float [4, 3]"},
      {"dtype", "rank 2 has parameter 'head.weight' (Double"},
      {"frozen", "rank 2 has parameter 'head.bias' (Float [1]) where"},
      {"frozen_later", "rank 2 has parameter 'head.bias' (Float [1]) where"},
      {"layout", "rank 2 has parameter 'body.weight' (Float [4, 3], strides [1, 4]"},
      {"extra", "rank 2 has buffer 'head.extra' (Float [1]) where rank 0 has nothing"}};
  for (const auto& [how, message] : cases) {
    expect_refusal(launch(scenario(3, {"models_differ", how})), 1,
                   {message, "alike on every rank"});
  }
}

TEST(Divergence, AnUnusedParameter) {
  for (const char* backend : {"shm", "gloo"}) {
    expect_refusal(
        launch(scenario(2, {"unused_parameter"}, {"--backend", backend})), 1,
        {"root cause: rank 1", "parameter 'head.weight'", "1 more", ".find_unused = true"});
  }
}

TEST(Divergence, LoadOrToAfterReplicate) {
  for (const char* how : {"load", "to"}) {
    expect_refusal(launch(scenario(2, {"replaced_after_replicate", how})), 1,
                   {"root cause: rank 1", "parameter 'body.weight'", "before ctx.replicate"});
  }
}

void expect_step_is_caught(const std::string& how, const std::string& culprit,
                           const std::string& fix) {
  for (const char* optimizer : {"fused", "stock_adam", "stock_sgd"}) {
    for (const char* next_call : {"step", "backward", "same_again", "return"}) {
      SCOPED_TRACE(std::string(optimizer) + ", then " + next_call);
      const auto result =
          launch(scenario(2, {"step_on_local_gradients", how, optimizer, next_call}));
      expect_refusal(result, 1, {"rank ", culprit, "never reduced", fix});
      EXPECT_THAT(result.output, testing::Not(testing::HasSubstr("went on")));
    }
  }
}

TEST(Divergence, AStepAfterPlainBackward) {
  expect_step_is_caught("plain", "parameter '", "Call ctx.backward(loss)");
}

TEST(Divergence, AStepAfterABackwardThatDidNotSync) {
  expect_step_is_caught("no_sync", "parameter '", ".sync = false");
}

TEST(Divergence, AStepOnATensorInNoReplica) {
  expect_step_is_caught("stray", "shape [7]", "ctx.replicate");
}

TEST(Divergence, PlainAndReducedGradientsMixed) {
  expect_refusal(launch(scenario(2, {"mix_plain_and_reduced_gradients"})), 1,
                 {"parameter 'body.weight'", "loss.backward()"});
}

TEST(Divergence, AModelThatWasNeverReplicated) {
  expect_refusal(launch(scenario(2, {"forget_to_replicate"})), 1,
                 {"no replicated parameter", "ctx.replicate"});
}

TEST(Divergence, GoingOnAfterAFailedBackward) {
  expect_refusal(launch(scenario(2, {"swallow_a_failed_backward"})), 1,
                 {"an earlier ctx.backward threw"});
}

TEST(Divergence, ABackwardInsideABackward) {
  expect_refusal(launch(scenario(2, {"backward_inside_backward"})), 1,
                 {"head.bias", "a backward() inside ctx.backward"});
}

TEST(Divergence, LoadersThatDiffer) {
  expect_refusal(launch(scenario(2, {"loaders_differ"})), 1,
                 {"rank 1 has 11 samples where rank 0 has 10"});
}

TEST(Divergence, TheSameRandomNumbersGetOneWarning) {
  const auto result = launch(scenario(3, {"random_numbers", "torch", "dropout"}));
  expect_refusal(result, 0, {"ctx.seed(n)"});
  EXPECT_EQ(count_of(result.output, "all ranks draw the same random numbers"), 1);

  EXPECT_EQ(launch(scenario(3, {"random_numbers", "ctx", "dropout"})).output, "");
  EXPECT_EQ(launch(scenario(3, {"random_numbers", "nobody", "dropout"})).output, "");
  EXPECT_EQ(launch(scenario(3, {"random_numbers", "torch", "no_draws"})).output, "");
  EXPECT_EQ(launch(scenario(1, {"random_numbers", "torch", "dropout"})).output, "");
}

}  // namespace
