// Host waits, launches, pageable copies and collectives' bytes, on both kinds of pretend device.

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <sys/stat.h>

#include <boost/json/parse.hpp>

#include "tests/integration/scenario_job.h"
#include "tests/support/rig.h"
#include "tests/support/scratch_dir.h"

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

Rig stand_in_for_training() { return Rig::stand_in().with({{"FAKE_CUDA_PLAUSIBLE", "1"}}); }

JobResult count_a_step(const Rig& rig, std::vector<std::string> wishes) {
  wishes.insert(wishes.begin(), {"print_counts_of_a_step", "accumulate", "log", "check_drift"});
  JobResult result = rig.launch(scenario(2, wishes, {"--log-every", "1000"}));
  EXPECT_EQ(result.code, 0) << result.output;
  return result;
}

// Those steps include a check for drift.
void expect_no_waits(const Rig& rig, const char* how) {
  for (const auto& [mode, update] :
       {std::pair("whole", "scale"), {"split", "clip_on_device"}, {"sharded", "scale"}}) {
    const auto result = count_a_step(rig, {mode, update, how});
    EXPECT_EQ(count_of(result.output, ": 0 waits, 0 pageable"), 4) << mode << result.output;
    EXPECT_EQ(count_of(result.output, "warning"), 0) << result.output;
  }
}

TEST(SimulatedCounts, NoWaitInAnyMode) { expect_no_waits(Rig::simulated(), "eager"); }
TEST(StandIn, NoWaitInAnyMode) { expect_no_waits(stand_in_for_training(), "static"); }
TEST(StandIn, NoWaitInAReplay) { expect_no_waits(stand_in_for_training(), "capture"); }

TEST(StandIn, AReplayHasTheCollectivesAndItsGraphEndsBeforeNccl) {
  const auto result = count_a_step(stand_in_for_training(), {"split", "capture"});
  EXPECT_THAT(result.output,
              testing::ContainsRegex("rank 1: 0 waits, 0 pageable, 2048 bytes, .{1,2} la"));
  EXPECT_LT(result.output.find("rank 1 a graph is destroyed"),
            result.output.find("rank 1 nccl destroy"));
  EXPECT_EQ(count_of(result.output, "context on GPU"), 2) << result.output;
}

TEST(SimulatedReplay, ThatDiffersFromAnEagerStepIsGivenUp) {
  const auto result = count_a_step(Rig::simulated().with({{"SIM_FAULT", "replay"}}), {"capture"});
  EXPECT_THAT(result.output,
              testing::HasSubstr("has differed from an eager step in the parameters"));
}

TEST(SimulatedRequests, AreServedOnceAndSoonByStaticGraphsAndReplays) {
  for (const char* how : {"static", "capture"}) {
    const ScratchDir dir;
    const auto result =
        Rig::simulated().launch(scenario(2, {"ask_to_save_and_to_stop", dir.path(), how}));
    EXPECT_EQ(result.code, 75) << result.output;
    EXPECT_EQ(count_of(result.output, "ddplaunch: saved "), 2) << result.output;
    EXPECT_THAT(result.output, testing::ContainsRegex("step-0000000[5-7].*step-0000001[5-7]"));
  }
}

TEST(SimulatedStaticGraph, NamesARankThatDeparts) {
  for (const auto& [how, what] :
       {std::pair("unused", "parameter 'bias'"), {"hook", "has a hook"}}) {
    const auto result = Rig::simulated().launch(scenario(2, {"depart_from_a_static_graph", how}));
    EXPECT_THAT(result.output,
                testing::ContainsRegex(std::string("root cause: rank 1 .*not static.*") + what));
  }
}

TEST(StandIn, AStaticBackwardWaitsForNoOtherHost) {
  const ScratchDir dir;
  ASSERT_EQ(mkfifo((dir.path() / "fifo").c_str(), 0600), 0);
  const auto result = stand_in_for_training().launch(
      scenario(2, {"a_static_backward_waits_for_no_host", dir.path() / "fifo", "static"},
               {"--log-every", "1000", "--hang-timeout", "30s"}));
  EXPECT_EQ(result.code, 0) << result.output;
}

TEST(StandIn, ASaveQueuesItsCopiesAndGetsTheRightBytes) {
  for (const char* slow : {"copies", "compute"}) {
    const ScratchDir dir;
    const auto result = Rig::stand_in()
                            .with({{"FAKE_CUDA_SLOW", slow}})
                            .launch(scenario(1, {"print_counts_of_a_save", dir.path()}));
    EXPECT_EQ(result.code, 0) << result.output;
    EXPECT_THAT(result.output, testing::HasSubstr("a save: 2 waits, 0 pageable"));
  }
}

// FSDP2 sends 2 + 2 + 4 bytes for each value of a block in each micro-batch, and 2 + 4 for the
// rest. Each all-gather of ZeRO's needs two launches, to pack and to unpack its bucket.
TEST(StandIn, CountsAStepOfGpt2) {
  constexpr std::int64_t kInBlocks = 85'054'464;
  constexpr std::int64_t kOutside = 39'421'440;
  for (const auto& [mode, gathers] : {std::pair("default", 0), {"split", 4}, {"sharded", 2}}) {
    const auto result = stand_in_for_training().launch({"--nproc", "2", "--log-every", "1000",
                                                        built("tests/workloads.so"), "gpt2",
                                                        "--mode", mode, "--batch", "1", "--count"});
    ASSERT_EQ(result.code, 0) << result.output;
    const std::size_t start = result.output.find("{\"host_waits");
    const auto counts =
        boost::json::parse(result.output.substr(start, result.output.find('}', start) + 1 - start));
    std::cout << mode << ": " << counts << '\n';
    EXPECT_EQ(counts.at("host_waits"), 0);
    EXPECT_LE(counts.at("launches_in_update").as_int64(), 20 + 2 * gathers);
    EXPECT_LE(counts.at("collective_bytes").as_int64(), 4 * (8 * kInBlocks + 6 * kOutside));
  }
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
