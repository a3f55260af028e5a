// Whole jobs on the simulated devices: which device each rank gets, and what the audit finds.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/integration/scenario_job.h"
#include "tests/support/rig.h"

namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

JobResult when_last_rank_strays(const std::string& how,
                                const std::vector<std::string>& flags = {}) {
  return Rig::simulated().launch(scenario(2, {"last_rank_strays", how}, flags));
}

TEST(Simulated, EachRankTrainsOnItsOwnDeviceAndTheSummarySaysSo) {
  const auto result = Rig::simulated().launch(
      {"--strict-placement", built("tests/scenarios.so"), "train_on_device"});
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_THAT(result.output, HasSubstr("running on 4 GPUs: this node has 4 GPUs."));
  EXPECT_THAT(result.summary, HasSubstr("finished after 6 steps"));
  for (int rank = 0; rank < 4; ++rank) {
    EXPECT_THAT(result.output, HasSubstr(fmt::format("rank {0} trained on sim:{0}", rank)));
    EXPECT_THAT(result.summary,
                ContainsRegex(fmt::format("{0} +sim:{0} +[0-9.]+ KiB +[0-9.]+ MiB", rank)));
  }
}

TEST(Simulated, TheExampleLearns) {
  const auto result =
      Rig::simulated().launch({"--nproc", "2", "--strict-placement", built("examples/minimal.so")});
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_THAT(result.output, ContainsRegex("step 320  loss 0\\.[01]"));
}

TEST(Simulated, RanksTakeTheListedDevicesAndLeaveDeviceZeroAlone) {
  const auto result = Rig::simulated().launch(
      {"--devices", "3, 2", "--strict-placement", built("tests/scenarios.so"), "train_on_device"});
  expect_refusal(result, 0, {"rank 0 trained on sim:3", "rank 1 trained on sim:2"});
}

TEST(Simulated, TheAuditWarnsOnceWithRankDeviceAndSize) {
  const auto model = when_last_rank_strays("model");
  expect_refusal(
      model, 0,
      {"warning: after the first step, rank 1 has a context on sim:0 and has held 2.0 KiB",
       "its own device is sim:1"});
  EXPECT_EQ(count_of(model.output, "warning"), 1);
  expect_refusal(when_last_rank_strays("thread"), 0, {"at exit, rank 1", "sim:0", "1.0 MiB"});
  expect_refusal(when_last_rank_strays("context"), 0, {"at exit, rank 1", "sim:0", "held 0 B"});
  const auto clean = when_last_rank_strays("not at all");
  EXPECT_EQ(clean.code, 0) << clean.output;
  EXPECT_EQ(count_of(clean.output, "warning"), 0);
}

TEST(Simulated, StrictPlacementMakesAFindingAFailure) {
  for (const char* how : {"model", "thread", "context", "exit"}) {
    expect_refusal(when_last_rank_strays(how, {"--strict-placement"}), 1,
                   {"root cause: rank 1", "context on sim:0"});
  }
}

TEST(Simulated, TheAuditLooksAfterStartUp) {
  const auto result = Rig::simulated()
                          .with({{"SCENARIO_TOUCHES_ON_LOAD", "sim:0"}})
                          .launch(scenario(2, {"print_place"}, {"--strict-placement"}));
  expect_refusal(result, 1, {"after start-up, rank 1 has a context on sim:0"});
}

TEST(Simulated, TheDeviceIsPinnedBeforeTheTrainerIsLoaded) {
  const auto result = Rig::simulated()
                          .with({{"SCENARIO_TOUCHES_ON_LOAD", "sim"}})
                          .launch(scenario(2, {"print_place"}, {"--strict-placement"}));
  EXPECT_EQ(result.code, 0) << result.output;
}

TEST(Simulated, ACpuJobHasNoDeviceOfItsOwn) {
  const auto result = Rig::simulated()
                          .with({{"SCENARIO_TOUCHES_ON_LOAD", "sim:0"}})
                          .launch(scenario(1, {"print_place"}, {"--device", "cpu"}));
  expect_refusal(result, 0, {"context on sim:0", "its own device is cpu"});
}

TEST(Simulated, AModelMaySpreadOverFreeDevicesOnly) {
  const auto spread = [](const char* devices) {
    return Rig::simulated().launch(
        scenario(2, {"train_spread_out"}, {"--devices", devices, "--strict-placement"}));
  };
  const auto with_room = spread("0,2");
  EXPECT_EQ(with_room.code, 0) << with_room.output;
  EXPECT_THAT(with_room.summary, HasSubstr("sim:2,sim:3"));
  expect_refusal(spread("0,1"), 2, {"rank 0's sim:1 and rank 1's sim:1", "--gpus-per-rank 2"});
  expect_refusal(when_last_rank_strays("kept"), 1,
                 {"rank 1 has parameter 'first'", "on extra device 1", "on ctx.device()"});
}

TEST(Simulated, AWorkerAloneSaysWhatItChose) {
  const auto result =
      Rig::simulated().start_worker({built("tests/scenarios.so"), "train_on_device"}).finish();
  expect_refusal(result, 0, {"running on GPUs: CUDA shows 4.", "trained on sim:0"});
}

}  // namespace
