// Restarts on one node: from a snapshot in memory, and on standby workers.

#include <fmt/format.h>

#include <csignal>
#include <iterator>
#include <sstream>

#include "tests/integration/nodes.h"
#include "tests/support/rig.h"

namespace {

const std::vector<std::string> kAtEveryStep{"--max-restarts=1", "--snapshot-percent=100"};

// Step 7 has fewer samples than ranks, and ends an epoch.
TEST(Snapshots, LoseNoStepInAnyMode) {
  for (const auto& [mode, step] : {std::pair("local", 3),
                                   {"split", 7},
                                   {"sharded", 12},
                                   {"optimizer=stock", 1},
                                   {"frozen", 6},
                                   {"static", 9}}) {
    const ResumableRun unbroken;
    const ResumableRun killed;
    unbroken.launch(3, {mode});
    expect_ending(killed.launch(3, {mode, "every=5", fmt::format("die={}", step)}, kAtEveryStep), 0,
                  {fmt::format("resumed from a snapshot in memory, after step {}.", step)});
    killed.expect_same_bits_as(unbroken);
  }
}

TEST(SimulatedSnapshots, ComeFromTheRanksOwnDevices) {
  const ResumableRun unbroken;
  const ResumableRun killed;
  std::vector<std::string> flags{"--devices=1-2", "--strict-placement"};
  Rig::simulated().launch(unbroken.arguments(2, {"sharded"}, flags));
  flags.insert(flags.end(), kAtEveryStep.begin(), kAtEveryStep.end());
  expect_ending(
      Rig::simulated().launch(killed.arguments(2, {"sharded", "every=5", "die=8"}, flags)), 0,
      {"in memory, after step 8."});
  killed.expect_same_bits_as(unbroken);
}

TEST(Snapshots, YieldToTheDisk) {
  expect_ending(ResumableRun().launch(2, {"every=5", "die=10"}, kAtEveryStep), 0,
                {"step-00000010, after step 10."});
  expect_ending(ResumableRun().launch(2, {"every=5", "die=8"},
                                      {"--max-restarts=1", "--snapshot-percent= Off"}),
                0, {"step-00000005, after step 5."});
  // This trainer saves only where it chooses to.
  const JobResult by_hand = ResumableRun().launch(2, {"die=8"}, kAtEveryStep);
  EXPECT_EQ(by_hand.code, 0);
  EXPECT_EQ(count_of(by_hand.output, "resumed"), 0) << by_hand.output;
}

TEST(Snapshots, AreNotTakenBetweenAccumulatedGradients) {
  const ResumableRun unbroken;
  const ResumableRun killed;
  unbroken.launch(2, {"accumulate=3"});
  expect_ending(killed.launch(2, {"accumulate=3", "every=99", "die=5"}, kAtEveryStep), 0,
                {"in memory, after step 3."});
  killed.expect_same_bits_as(unbroken);
}

TEST(Snapshots, AreGivenUpWithAWarningAndTheJobGoesOn) {
  const ResumableRun run;
  std::vector<std::string> limited{"prlimit", "--fsize=100000000"};
  std::ranges::copy(ddplaunch_with(run.arguments(2, {"every=5", "die=8"}, kAtEveryStep)),
                    std::back_inserter(limited));
  expect_ending(Job(limited).finish(), 0, {"are given up", "ulimit -f", "after step 5."});
  expect_ending(ResumableRun().launch(2, {"every=5", "die=8", "unsavable=7"}, kAtEveryStep), 0,
                {"are given up", "rank 1 cannot save step 7: not now", "after step 5."});
}

std::vector<pid_t> await_standbys(pid_t daemon, int count) {
  // No event tells that a standby has started.
  const char* script =
      R"sh(until [ "$(pgrep -c -P "$0" -x ddp-standby)" = "$1" ]; do sleep 0.1; done; pgrep -P "$0" -x ddp-standby)sh";
  std::istringstream listed(
      Job({"timeout", "100", "sh", "-c", script, std::to_string(daemon), std::to_string(count)})
          .finish()
          .output);
  return {std::istream_iterator<pid_t>(listed), {}};
}

pid_t last_process_of(const std::string& output, int rank) {
  const std::string label = fmt::format("rank {} is process ", rank);
  return static_cast<pid_t>(number_after(output.substr(output.rfind(label)), label));
}

TEST(Standbys, BecomeTheRanksOfARestartThatResumesFromMemoryByDefault) {
  const ResumableRun run;
  Job job(ddplaunch_with(
      run.arguments(2, {"epochs=99999999", "interval=3600000"}, {"--max-restarts=2"})));
  pid_t rank = last_process_of(job.await("is process", 2), 1);
  const pid_t daemon = parent_of(rank);
  ASSERT_GT(daemon, 1);
  std::vector<pid_t> standbys = await_standbys(daemon, 2);
  kill(rank, SIGKILL);
  rank = last_process_of(job.await("is process", 4), 1);
  EXPECT_THAT(standbys, testing::Contains(rank));

  standbys = await_standbys(daemon, 2);
  ASSERT_EQ(standbys.size(), 2);
  kill(standbys[0], SIGKILL);  // Its rank is then spawned as usual.
  await_standbys(daemon, 1);
  kill(rank, SIGKILL);
  job.await("is process", 6);
  job.signal(SIGTERM);
  const JobResult result = job.finish();
  EXPECT_EQ(result.code, 75);
  EXPECT_EQ(count_of(result.output, "resumed from a snapshot in memory"), 2) << result.output;
  const ResumableRun unbroken;
  unbroken.launch(2, {"epochs=99999999"}, {"--max-steps", std::to_string(run.newest().step)});
  run.expect_same_bits_as(unbroken);
}

TEST(Standbys, EndWithALauncherThatIsKilled) {
  const ResumableRun run;
  Job job(ddplaunch_with(run.arguments(1, {"stick=1", "every=5"}, kAtEveryStep)));
  const pid_t daemon = parent_of(last_process_of(job.await("stuck"), 0));
  ASSERT_GT(daemon, 1);
  const std::string standby = std::to_string(await_standbys(daemon, 1).at(0));
  // It keeps no snapshot alive either.
  const auto files = Job({"ls", "-l", "/proc/" + standby + "/fd"}).finish();
  EXPECT_THAT(files.output, testing::AllOf(testing::HasSubstr("socket:"),
                                           testing::Not(testing::HasSubstr("memfd"))));
  kill(daemon, SIGKILL);
  job.finish();
  EXPECT_FALSE(std::filesystem::exists("/proc/" + standby));
}

// Each attempt dies long before its own clock would reach the interval.
TEST(Snapshots, DoNotKeepAJobThatOftenFailsFromSaving) {
  const ResumableRun run;
  Job job(ddplaunch_with(run.arguments(1, {"epochs=99999999", "interval=1000", "die_after_ms=400"},
                                       {"--max-restarts=50", "--snapshot-percent=100"})));
  job.await("saved /");
  job.signal(SIGTERM);
  EXPECT_GT(count_of(job.finish().output, "resumed from a snapshot"), 0);
}

}  // namespace
