// Where there is no right result, the job names the cause.

#include "tests/integration/resumable_job.h"

namespace {

TEST(Questionable, ABackwardInsideBackwardPointsToRecompute) {
  for (const char* how : {"plain", "find_unused", "accumulate"}) {
    expect_ending(launch(scenario(2, {"recomputes_by_hand", how})), 1,
                  {"'1.", "ddplaunch::recompute"});
  }
}

TEST(Questionable, ALayersErrorOnAShortSliceGetsAdvice) {
  expect_ending(launch(scenario(2, {"short_last_batch", "1"})), 1,
                {"root cause: rank 1", "slice of a batch of 1 has no samples", "dummy_batches"});
  expect_ending(launch(scenario(2, {"short_last_batch", "2"})), 1,
                {"has one sample", "SyncBatchNorm"});
}

TEST(Questionable, EachDoubtfulCallGetsOneWarning) {
  const ScratchDir dir;
  const auto result = launch(scenario(2, {"questionable_calls", dir.path(), "cut"}));
  expect_ending(result, 0, {"step 1  mean 2\n"});  // (1 + 2 * 6 / 8) / (1 + 2 / 8)
  for (const char* warning : {"all_gather_with_grad", "'average/weight' differs", "'bank' differs",
                              "no hook sees", "buffer 'cache'", "only rank 1's shard"}) {
    EXPECT_EQ(count_of(result.output, warning), 1) << warning << '\n' << result.output;
  }
  EXPECT_EQ(count_of(result.output, "differs between ranks"), 2);
}

TEST(Questionable, TorchSaveOfShardsOnOneRankPointsToExportWeights) {
  const ScratchDir dir;
  const auto result = launch(scenario(2, {"questionable_calls", dir.path(), "save"}));
  expect_ending(result, 1, {"every rank must call", "export_weights"});
  EXPECT_EQ(count_of(result.output, "all_gather_with_grad"), 0);
}

TEST(Questionable, ANanInTheLastStepFailsTheJobForGood) {
  const auto result = launch(scenario(2, {"nan_in_the_last_step"}, {"--max-restarts", "2"}));
  expect_ending(result, 1, {"after step 1, parameter 'weight'", "kSkip"});
  EXPECT_EQ(count_of(result.output, "root cause"), 1);
}

}  // namespace
