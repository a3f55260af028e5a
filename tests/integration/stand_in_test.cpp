// LibTorch's real CUDA and NCCL code, under ours, over the stand-in of support/fake_cuda/.

#include <gmock/gmock.h>

#include <csignal>
#include <regex>

#include "common/network.h"
#include "tests/integration/scenario_job.h"
#include "tests/support/rig.h"
#include "tests/support/scratch_dir.h"

namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::UnorderedElementsAre;

std::vector<std::string> matches(const std::string& output, const std::string& pattern) {
  std::vector<std::string> found;
  // From the start of a line, since a summary quotes a rank's last ones.
  const std::regex expression(R"((?:^|\n)\[cuda\] )" + pattern);
  for (std::sregex_iterator match(output.begin(), output.end(), expression), end; match != end;
       ++match) {
    found.push_back(match->format("$1:$2"));
  }
  return found;
}

// Each as RANK:GPU.
std::vector<std::string> contexts(const JobResult& result) {
  return matches(result.output, R"(rank (\d) context on GPU (\d))");
}

std::vector<std::string> nccl_steps(const JobResult& result, const std::string& rank) {
  return matches(result.output, "rank " + rank + R"( nccl ([a-z ]+) on GPU (\d))");
}

JobResult train_with(const std::string& visible, const std::vector<std::string>& flags = {}) {
  return Rig::stand_in()
      .with({{"CUDA_VISIBLE_DEVICES", visible}})
      .launch(scenario(2, {"train_on_device"}, flags));
}

// Two tasks, as a scheduler starts them, each with its own view of the GPUs.
JobResult run_tasks(const std::string& first_sees, const std::string& second_sees,
                    const char* hidden_by = "CUDA_VISIBLE_DEVICES") {
  const auto port = ddplaunch::listen_on_loopback(0).port;
  const auto start = [&](int rank, const std::string& visible) {
    return Rig::stand_in()
        .with(task_of_two(rank, port, "auto"))
        .with({{"CUDA_VISIBLE_DEVICES", "0"}})
        .with({{hidden_by, visible}})
        .start_worker({built("tests/scenarios.so"), "train_on_device"});
  };
  Job first = start(0, first_sees);
  Job second = start(1, second_sees);
  JobResult result = first.finish();
  result.output += second.finish().output;
  return result;
}

TEST(StandIn, AJobTouchesOnlyEachRanksOwnGpuFromStartUpToShutdown) {
  const auto result = Rig::stand_in().launch(scenario(3, {"train_on_device"}));
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_THAT(contexts(result), UnorderedElementsAre("0:0", "1:1", "2:2")) << result.output;
  EXPECT_THAT(nccl_steps(result, "2"),
              ElementsAre("init:2", "first collective:2", "finalize:2", "destroy:2"));
  EXPECT_EQ(count_of(result.output, "arning"), 0) << result.output;
}

TEST(StandIn, SavingAndRestoringTouchOnlyEachRanksOwnGpu) {
  const ScratchDir dir;
  const auto result =
      Rig::stand_in().launch(scenario(2, {"save_and_restore", dir.path()}, {"--devices", "3,1"}));
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_THAT(contexts(result), UnorderedElementsAre("0:3", "1:1")) << result.output;
}

TEST(StandIn, SnapshotsAndStandbysTouchOnlyEachRanksOwnGpu) {
  const ScratchDir dir;
  const auto result = Rig::stand_in().launch(scenario(
      2, {"restart_on_a_standby", dir.path()},
      {"--devices=3,1", "--max-restarts=1", "--snapshot-percent=100", "--strict-placement"}));
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_THAT(result.output, HasSubstr("resumed from a snapshot in memory"));
  // A context from before the standby had its rank would be missing here.
  EXPECT_THAT(contexts(result), UnorderedElementsAre("0:3", "1:1", "0:3", "1:1")) << result.output;
}

TEST(StandIn, SplitStateAndShardedBlocksTouchOnlyEachRanksOwnGpu) {
  const ScratchDir dir;
  const auto result =
      Rig::stand_in().launch(scenario(3, {"train_sharded", dir.path()}, {"--devices", "3,1,2"}));
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_THAT(contexts(result), UnorderedElementsAre("0:3", "1:1", "2:2")) << result.output;
}

TEST(StandIn, AMeshSplitsTheWorldsCommunicatorOnEachRanksOwnGpu) {
  const auto result = Rig::stand_in()
                          .with({{"FAKE_CUDA_PLAUSIBLE", "1"}})
                          .launch(scenario(4, {"use_a_mesh_on_devices"},
                                           {"--devices", "3,1,2,0", "--strict-placement"}));
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_THAT(contexts(result), UnorderedElementsAre("0:3", "1:1", "2:2", "3:0")) << result.output;
  const std::vector<std::string> steps = nccl_steps(result, "0");
  EXPECT_EQ(std::ranges::count(steps, "init:3"), 1);
  EXPECT_EQ(std::ranges::count(steps, "split:3"), 3);
  EXPECT_EQ(std::ranges::count(steps, "destroy:3"), 4);
  EXPECT_EQ(count_of(result.output, "arning"), 0) << result.output;
}

TEST(StandIn, FollowsEveryWayOfChoosingGpus) {
  for (const auto& result : {train_with("3,2"), train_with(" 3 , 2 "), train_with("3 2"),
                             train_with("GPU-3, GPU-2-fake"), train_with("MIG-3-0,MIG-2-0"),
                             train_with("1,2,3", {"--devices", "2,1"}), run_tasks("3", "2")}) {
    EXPECT_EQ(result.code, 0) << result.output;
    EXPECT_THAT(contexts(result), UnorderedElementsAre("0:3", "1:2")) << result.output;
  }
}

TEST(StandIn, RefusesTwoRanksOnOneGpuBeforeNcclStarts) {
  for (const auto& result :
       {run_tasks("2", "2"), run_tasks("2,1", "0,2"), train_with("MIG-1-0,MIG-1-1")}) {
    EXPECT_EQ(result.code, 2);
    EXPECT_THAT(result.output, HasSubstr("are one physical GPU"));
    EXPECT_EQ(count_of(result.output, "nccl init"), 0);
  }
}

TEST(StandIn, WarnsOfTasksThatCannotSeeEachOthersGpus) {
  const auto confined = run_tasks("3", "2", "FAKE_CUDA_CGROUP");
  EXPECT_EQ(confined.code, 0) << confined.output;
  EXPECT_EQ(count_of(confined.output, "--gpus-per-node"), 1) << confined.output;
  EXPECT_EQ(count_of(run_tasks("3", "2").output, "warning"), 0);
}

TEST(StandIn, RefusesAJobInWhichOnlySomeRanksFindAGpu) {
  const auto result = run_tasks("2", "");
  EXPECT_EQ(result.code, 2);
  EXPECT_THAT(result.output, HasSubstr("rank 0 found a GPU and rank 1 found none"));
}

TEST(StandIn, ASpreadModelHasACommunicatorForEachGpu) {
  const auto result = Rig::stand_in().launch(
      scenario(2, {"train_spread_out"}, {"--gpus-per-rank", "2", "--strict-placement"}));
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_THAT(contexts(result), UnorderedElementsAre("0:0", "0:1", "1:2", "1:3"));
  EXPECT_THAT(nccl_steps(result, "1"),
              testing::IsSupersetOf({"first collective:2", "first collective:3", "destroy:3"}));
}

TEST(StandIn, TheAuditFindsWhatTheDriverSees) {
  for (const char* how : {"model", "thread", "context"}) {
    const auto result =
        Rig::stand_in().launch(scenario(2, {"last_rank_strays", how}, {"--strict-placement"}));
    EXPECT_EQ(result.code, 1) << how << result.output;
    EXPECT_THAT(contexts(result), testing::Contains("1:0"));
    EXPECT_THAT(result.output, HasSubstr("rank 1 has a context on cuda:0"));
  }
}

TEST(StandIn, AFailingRankWaitsForNobody) {
  const auto result = Rig::stand_in().launch(scenario(2, {"last_rank_fails_in_training", "throw"}));
  EXPECT_EQ(result.code, 1);
  EXPECT_THAT(result.output, HasSubstr("the disk is full"));
  EXPECT_THAT(contexts(result), UnorderedElementsAre("0:0", "1:1"));
  EXPECT_THAT(nccl_steps(result, "1"), ElementsAre("init:1", "first collective:1"));
}

TEST(StandIn, NcclsOwnFailuresEndTheJobAndNameTheRank) {
  const auto failing = [](const char* fault) {
    const auto result = Rig::stand_in()
                            .with({{"FAKE_NCCL_FAULT", fault},
                                   {"TORCH_NCCL_DUMP_ON_TIMEOUT", "0"},
                                   {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "100"}})
                            .launch(scenario(2, {"last_rank_fails_in_training", "in NCCL"}));
    EXPECT_THAT(contexts(result), UnorderedElementsAre("0:0", "1:1")) << result.output;
    return result;
  };
  const auto at_start = failing("1 init");
  EXPECT_EQ(at_start.code, 1);
  EXPECT_THAT(at_start.output, HasSubstr("NCCL cannot start on cuda:1"));
  const auto later = failing("1 async");
  // The next collective's exception and the watchdog's abort race each other.
  EXPECT_THAT(later.code, testing::AnyOf(1, 128 + SIGABRT)) << later.output;
  EXPECT_THAT(later.output, HasSubstr("root cause: rank 1 on"));
}

TEST(StandIn, UploadsOverlapAndAreSafeWhicheverStreamIsSlow) {
  for (const char* slow : {"copies", "compute"}) {
    for (const char* workers : {"0", "2"}) {
      const auto result =
          Rig::stand_in()
              .with({{"FAKE_CUDA_SLOW", slow}})
              .launch(scenario(1, {"print_wrong_uploads", workers}, {"--devices", "1"}));
      EXPECT_THAT(contexts(result), ElementsAre("0:1"));
      EXPECT_THAT(result.output,
                  testing::ContainsRegex("\n0 wrong, 80 overlapped, at most 1?[0-9] blocks"))
          << slow << " with " << workers << " workers";
    }
  }
}

TEST(StandIn, AttentionTakesAnEmptySliceWhicheverKernelIsPreferred) {
  for (const char* kernel : {"default", "cudnn"}) {
    const auto result = Rig::stand_in().launch(scenario(1, {"attend_to_no_samples", kernel}));
    EXPECT_EQ(result.code, 0) << result.output;
    EXPECT_THAT(result.output, HasSubstr("output [0, 4, 128, 64], gradient [0, 4, 128, 64]"));
  }
}

TEST(StandIn, DeterminismReachesNcclOnlyByTheFlagAndALateSwitchGetsOneWarning) {
  const auto early =
      Rig::stand_in().launch(scenario(2, {"turn_determinism_on", "yes"}, {"--deterministic"}));
  EXPECT_EQ(count_of(early.output, "nccl may use ^NVLS"), 2) << early.output;
  EXPECT_EQ(count_of(early.output, "warning"), 0) << early.output;
  const auto late = Rig::stand_in().launch(scenario(2, {"turn_determinism_on", "yes"}));
  EXPECT_EQ(late.code, 0) << late.output;
  EXPECT_EQ(count_of(late.output, "nccl may use every algorithm"), 2) << late.output;
  EXPECT_EQ(count_of(late.output, "--deterministic"), 1) << late.output;
}

TEST(StandIn, TheRankWhoseGpuHangsIsBlamed) {
  for (const auto& [rank, mode] : {std::pair("2", "clip"), {"1", "sharded"}}) {
    const auto result = Rig::stand_in().launch(
        scenario(3, {"one_gpu_hangs", rank, mode}, {"--hang-timeout", "8s"}));
    EXPECT_EQ(result.code, 124);
    EXPECT_THAT(result.output, testing::ContainsRegex(std::string("root cause: rank ") + rank +
                                                      " [^\n]* its GPU[^\n]*the others wait"));
  }
}

// Each rank's seconds of data, compute, waiting and saving.
std::vector<std::array<double, 4>> time_table_of(const JobResult& result) {
  std::vector<std::array<double, 4>> rows;
  const std::regex row(R"(([\d.]+)s +([\d.]+)s +([\d.]+)s +([\d.]+)s\n)");
  for (std::sregex_iterator match(result.summary.begin(), result.summary.end(), row), end;
       match != end; ++match) {
    rows.push_back({std::stod(match->str(1)), std::stod(match->str(2)), std::stod(match->str(3)),
                    std::stod(match->str(4))});
  }
  return rows;
}

JobResult train_on_slow_gpus(const char* kernel_microseconds, std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), "train_on_a_slow_gpu");
  return Rig::stand_in()
      .with({{"FAKE_CUDA_SLOW", "all"}, {"FAKE_CUDA_KERNEL_US", kernel_microseconds}})
      .launch(scenario(2, arguments));
}

TEST(StandIn, TheGpusTimeIsComputeWhereverTheHostWaitsForIt) {
  const ScratchDir dir;
  for (const auto& result :
       {train_on_slow_gpus("20000", {"20"}), train_on_slow_gpus("20000", {"20", "clip"}),
        train_on_slow_gpus("20000", {"20", dir.path(), "save"})}) {
    ASSERT_EQ(time_table_of(result).size(), 2) << result.output;
    for (const auto& [data, compute, waiting, saving] : time_table_of(result)) {
      EXPECT_GT(compute, std::max({data, waiting, saving})) << result.summary;
    }
  }
}

TEST(StandIn, ClippingDoesNotMakeRankZeroLookSlow) {
  const auto result = train_on_slow_gpus("1000", {"300", "clip", "no_loader"});
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_EQ(count_of(result.output, "warning"), 0) << result.output;
}

TEST(StandIn, CheckDescribesTheGpusAndFindsThatNothingIsExchanged) {
  const auto result = Rig::stand_in().launch({"check", "--devices", "1,2"});
  EXPECT_EQ(result.code, 1);
  for (const char* part : {"NCCL 2.", "2 ranks over nccl", "Stand-in  0", "'all_reduce' failed"}) {
    EXPECT_THAT(result.output, HasSubstr(part));
  }
}

}  // namespace
