// What the shared-memory backend promises beyond right results.

#include <gmock/gmock.h>
#include <sched.h>

#include <csignal>
#include <filesystem>

#include "tests/integration/scenario_job.h"
#include "tests/support/scratch_dir.h"

namespace {

TEST(SharedMemory, IsTheDefaultAndStaysSmallHoweverLargeTheTensors) {
  const long bytes = std::stol(launch(scenario(3, {"print_shared_bytes"})).output);
  EXPECT_GT(bytes, 0);
  EXPECT_LT(bytes, 3 * 300 * 1024);
  EXPECT_EQ(launch(scenario(2, {"print_shared_bytes"}, {"--backend", "gloo"})).output, "0\n");
}

// A rank that spins gives up its core by yielding, which the kernel does not count as a sleep.
TEST(SharedMemory, SleepsWhenRanksOutnumberCores) {
  auto command = ddplaunch_with(scenario(2, {"print_sleeps_in_1000_barriers"}));
  command.insert(command.begin(), {"taskset", "-c", std::to_string(sched_getcpu())});
  EXPECT_GT(std::stol(Job(command).finish().output), 500);
}

TEST(SharedMemory, WaitsPastTheTimeoutForARankThatSendsHeartbeats) {
  const auto result = launch(
      scenario(2, {"last_rank_works_on_alone", "others_wait"}, {"--collective-timeout", "3s"}));
  EXPECT_EQ(result.code, 0) << result.output;
}

TEST(SharedMemory, LeavesNothingBehindAfterAKill) {
  const ScratchDir temporary;
  const ScratchDir state;
  Job job(ddplaunch_with(scenario(3, {"exchange_for_ever"})),
          {{"TMPDIR", temporary.path()}, {"DDPLAUNCH_STATE_DIR", state.path()}});
  job.await("running", 3);
  const auto jobs = std::filesystem::directory_iterator(state.path())->path();
  EXPECT_FALSE(std::filesystem::is_empty(jobs));
  job.signal(SIGKILL);
  EXPECT_EQ(job.finish().code, -SIGKILL);
  EXPECT_TRUE(std::filesystem::is_empty(jobs));
  EXPECT_TRUE(std::filesystem::is_empty(temporary.path()));
  for (const auto& entry : std::filesystem::directory_iterator("/dev/shm")) {
    EXPECT_THAT(entry.path().string(), testing::Not(testing::HasSubstr("ddplaunch")));
  }
}

}  // namespace
