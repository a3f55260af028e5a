// The launcher, with small shell programs as ranks.

#include <gmock/gmock.h>
#include <sched.h>

#include "tests/integration/scenario_job.h"
#include "tests/support/scratch_dir.h"

namespace {

using testing::HasSubstr;
using testing::Not;

ddplaunch::Variables with_fake_gpus(ddplaunch::Variables variables = {}) {
  variables["LD_LIBRARY_PATH"] = built("tests/rig");
  return variables;
}

TEST(Launcher, GivesEachRankItsPlace) {
  const auto result =
      launch(shell_ranks(3, "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $MASTER_ADDR"));
  EXPECT_EQ(result.code, 0);
  for (const char* line : {"0/3 0/3 127.0.0.1\n", "1/3 1/3 127.0.0.1\n", "2/3 2/3 127.0.0.1\n"}) {
    EXPECT_EQ(count_of(result.output, line), 1) << result.output;
  }
}

TEST(Launcher, PassesArgumentsAsTheyAre) {
  const auto result = launch({"printf", "[%s]", "a b", "", "$(false); *", "--nproc"});
  EXPECT_EQ(result.output, "[a b][][$(false); *][--nproc]");
}

TEST(Launcher, RunsAPythonScriptWithTheChosenInterpreter) {
  const ScratchDir dir;
  const auto script = dir.write("train.py", "");
  EXPECT_EQ(launch({script, "--epochs"}, {{"PYTHON_EXEC", "echo"}}).output,
            "-u " + script + " --epochs\n");
}

TEST(Launcher, CountsOnlyTheCoresThatItMayUse) {
  auto command =
      ddplaunch_with({"--nproc", "auto", "sh", "-c", "echo $WORLD_SIZE $OMP_NUM_THREADS"});
  command.insert(command.begin(), {"taskset", "-c", std::to_string(sched_getcpu())});
  EXPECT_EQ(Job(command).finish().output, "1 1\n");
}

TEST(Launcher, CountsGpusThroughNvml) {
  const std::vector<std::string> flags{
      "--device", "auto", "--nproc", "auto", "sh", "-c", "echo $WORLD_SIZE $DDPLAUNCH_DEVICE"};
  EXPECT_EQ(launch(flags, with_fake_gpus()).output, "4 cuda\n4 cuda\n4 cuda\n4 cuda\n");
  EXPECT_EQ(launch(flags, with_fake_gpus({{"CUDA_VISIBLE_DEVICES", "GPU-2"}})).output, "1 cuda\n");
}

TEST(Launcher, RefusesMoreRanksThanGpus) {
  expect_refusal(
      launch({"--device", "cuda", "--nproc", "5", built("examples/minimal.so")}, with_fake_gpus()),
      2, {"--nproc is 5", "4 GPUs", "Lower --nproc"});
}

TEST(Launcher, ShowsAnotherProgramOnlyTheGpusThatWereChosen) {
  const auto result = launch({"--device", "auto", "--devices", "2,0", "sh", "-c",
                              "echo $CUDA_VISIBLE_DEVICES $WORLD_SIZE [$DDPLAUNCH_DEVICES]"},
                             with_fake_gpus({{"CUDA_VISIBLE_DEVICES", "1, GPU-2, 3"}}));
  EXPECT_EQ(result.output, "3,1 2 []\n3,1 2 []\n");
}

TEST(Launcher, LoadsNeitherLibTorchNorCuda) {
  const auto result =
      launch({"--device", "auto", "sh", "-c", "cat /proc/$PPID/maps"}, with_fake_gpus());
  EXPECT_THAT(result.output, HasSubstr("libnvidia-ml"));
  for (const char* library : {"/libtorch", "/libc10", "/libcuda", "/libnccl"}) {
    EXPECT_THAT(result.output, Not(HasSubstr(library)));
  }
}

TEST(Launcher, StartsMoreRanksThanItsLimitOnOpenFilesAllowsAndLeavesThemThatLimit) {
  auto command = ddplaunch_with(shell_ranks(60, "ulimit -n"));
  command.insert(command.begin(), {"prlimit", "--nofile=64:"});
  EXPECT_EQ(count_of(Job(command).finish().output, "64\n"), 60);
}

TEST(Launcher, ATrainerHasMoreSocketsThanTheLimitOnOpenFilesAllows) {
  auto command = ddplaunch_with(scenario(12, {"print_place"}, {"--backend", "gloo"}));
  command.insert(command.begin(), {"prlimit", "--nofile=32:"});
  const auto result = Job(command).finish();
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_EQ(count_of(result.output, "sum 12\n"), 12);
}

TEST(Launcher, ADryRunShowsEachRankAndStartsNone) {
  const auto result =
      launch({"--device", "auto", "--devices", "3,1", "--dry-run", "echo", "it's ${local_rank}"},
             with_fake_gpus());
  EXPECT_EQ(result.code, 0);
  EXPECT_THAT(result.output,
              HasSubstr("/echo 'it'\\''s 1'\n  device: cuda:1\n  CUDA_VISIBLE_DEVICES=3,1\n"));
  EXPECT_EQ(count_of(result.output, "  WORLD_SIZE=2\n"), 2);
  EXPECT_THAT(result.output, Not(HasSubstr("it's")));
}

TEST(Launcher, ShowsItsHelpAndVersion) {
  EXPECT_THAT(launch({"--help"}).output, HasSubstr("--nproc, --nproc-per-node N|auto"));
  expect_refusal(launch({"--version"}), 0, {"ddplaunch 0."});
}

}  // namespace
