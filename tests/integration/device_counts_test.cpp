// Host waits, launches, pageable copies and collectives' bytes, on both kinds of pretend device.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/integration/scenario_job.h"
#include "tests/support/rig.h"

namespace {

void expect_single_calls_are_counted(const Rig& rig) {
  const auto result = rig.launch(scenario(2, {"print_counts_of_single_calls"}));
  EXPECT_EQ(result.code, 0) << result.output;
  for (const char* line : {"add: 0 waits, 0 pageable, 0 bytes, 1 launches",
                           "view: 0 waits, 0 pageable, 0 bytes, 0 launches",
                           "item: 1 waits, 0 pageable, 0 bytes, 0 launches",
                           "download: 1 waits, 1 pageable, 0 bytes, 0 launches",
                           "upload: 1 waits, 1 pageable, 0 bytes, 0 launches",
                           "pinned upload: 0 waits, 0 pageable, 0 bytes, 0 launches",
                           "all_reduce: 0 waits, 0 pageable, 2048 bytes, 0 launches",
                           "broadcast: 0 waits, 0 pageable, 1024 bytes, 0 launches"}) {
    EXPECT_EQ(count_of(result.output, line), 2) << line << '\n' << result.output;
  }
}

void expect_cost_of_a_step(const Rig& rig, std::vector<std::string> wishes, const char* rank_0,
                           const char* rank_1 = nullptr) {
  wishes.insert(wishes.begin(), "print_counts_of_a_step");
  const auto result = rig.launch(scenario(2, wishes, {"--log-every", "1000"}));
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_THAT(result.output, testing::HasSubstr(fmt::format("rank 0: {}", rank_0)));
  EXPECT_THAT(result.output,
              testing::HasSubstr(fmt::format("rank 1: {}", rank_1 ? rank_1 : rank_0)));
}

// The model has 1 KiB of weights. Each read of the device counts twice, as a timed wait precedes
// it.
void expect_cost_of_each_step(const Rig& rig) {
  expect_cost_of_a_step(rig, {"log"}, "0 waits, 0 pageable, 2048 bytes");
  expect_cost_of_a_step(rig, {"log", "split"}, "0 waits, 0 pageable, 2048 bytes");
  expect_cost_of_a_step(rig, {"log", "sharded"}, "0 waits, 0 pageable, 3072 bytes");
  expect_cost_of_a_step(rig, {"clip"}, "2 waits, 1 pageable, 2048 bytes",
                        "1 waits, 0 pageable, 2048 bytes");
}

// Accumulation compares weights, which the stand-in cannot do.
TEST(SimulatedCounts, AnAccumulatedStep) {
  expect_cost_of_a_step(Rig::simulated(), {"accumulate"}, "2 waits, 0 pageable, 2048 bytes");
}

TEST(SimulatedCounts, SingleCalls) { expect_single_calls_are_counted(Rig::simulated()); }
TEST(SimulatedCounts, AStepInEachMode) { expect_cost_of_each_step(Rig::simulated()); }
TEST(StandIn, CountsSingleCalls) { expect_single_calls_are_counted(Rig::stand_in()); }
TEST(StandIn, CountsAStepInEachMode) { expect_cost_of_each_step(Rig::stand_in()); }

TEST(StandIn, ABucketIsReducedAfterBackwardsKernelsAndBeforeTheOptimizers) {
  const auto result = Rig::stand_in()
                          .with({{"FAKE_CUDA_TRACE", "1"}})
                          .launch(scenario(1, {"print_counts_of_a_step"}));
  EXPECT_THAT(result.output,
              testing::ContainsRegex("stream 0: kernel\n"
                                     "[^\n]*stream [1-9][0-9]*: waits for stream 0\n"
                                     "[^\n]*stream [1-9][0-9]*: all-reduce of 1024 bytes\n"
                                     "[^\n]*stream 0: waits for stream [1-9][0-9]*\n"
                                     "[^\n]*stream 0: kernel\n"));
}

TEST(StandIn, LogsTheOrderOfWorkByStream) {
  const auto result = Rig::stand_in()
                          .with({{"FAKE_CUDA_TRACE", "1"}})
                          .launch(scenario(1, {"print_counts_of_single_calls"}));
  EXPECT_THAT(result.output,
              testing::ContainsRegex("stream 0: kernel\n.*stream 0: copy of 4 bytes\n[^\n]*host "
                                     "waits in cudaStreamSynchronize\n.*stream [1-9][0-9]*: waits "
                                     "for stream 0\n[^\n]*: all-reduce of 1024 bytes\n"));
}

}  // namespace
