// Jobs that die and go on.

#include <fmt/format.h>

#include <regex>

#include "tests/integration/resumable_job.h"
#include "tests/support/rig.h"

namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::vector<int> samples_in(const std::string& output) {
  std::vector<int> samples;
  std::istringstream lines(output);
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("samples [")) continue;
    std::istringstream numbers(std::regex_replace(line, std::regex("[^0-9]"), " "));
    for (int sample = 0; numbers >> sample;) samples.push_back(sample);
  }
  return samples;
}

TEST(Resume, EndsWithTheBitsOfARunThatNeverStopped) {
  for (const char* variant :
       {"optimizer=fused", "optimizer=stock", "optimizer=sgd", "local", "split", "sharded"}) {
    SCOPED_TRACE(variant);
    const ResumableRun unbroken;
    const ResumableRun broken;
    expect_ending(unbroken.launch(3, {variant}), 0, {"step-00000021"});
    // Amid the second epoch, and so with a changed learning rate.
    EXPECT_EQ(broken.launch(3, {variant, "every=5", "die=12"}).code, 128 + SIGKILL);
    expect_ending(
        broken.launch(3, {variant}), 0,
        {"resumed from " + (broken.directory() / "step-00000010").string() + ", after step 10."});
    broken.expect_same_bits_as(unbroken);
  }
}

// Its sums depend on where in a bucket a value lies, as NCCL's do.
TEST(Resume, SoItDoesOverGloo) {
  for (const char* mode : {"whole", "split", "sharded"}) {
    SCOPED_TRACE(mode);
    const ResumableRun unbroken;
    const ResumableRun broken;
    unbroken.launch(3, {mode}, {"--backend", "gloo"});
    broken.launch(3, {mode}, {"--backend", "gloo", "--max-steps", "5"});
    broken.launch(3, {mode}, {"--backend", "gloo"});
    broken.expect_same_bits_as(unbroken);
    EXPECT_EQ(broken.newest().version, mode == std::string("whole") ? 1 : 2);
  }
}

TEST(Resume, InAnotherModeAtAnotherSizeTrainingGoesOnAlike) {
  const auto last_line = [](const ScratchDir& dir, int ranks, const char* mode, const char* steps) {
    const auto result = launch(scenario(ranks, {"sharded_training", dir.path(), mode, steps}));
    EXPECT_EQ(result.code, 0) << result.output;
    return result.output.substr(result.output.find("output "), 30);
  };
  const ScratchDir dir;
  last_line(dir, 3, "sharded", "1");
  last_line(dir, 2, "split", "2");
  last_line(dir, 4, "sharded", "3");
  last_line(dir, 1, "whole", "4");
  last_line(dir, 4, "split", "5");
  EXPECT_EQ(last_line(dir, 3, "both", "6"), last_line(ScratchDir(), 1, "whole", "6"));
}

TEST(Resume, WhatFollowsAnEpochsLastStepRunsOnce) {
  const ResumableRun unbroken;
  const ResumableRun broken;
  unbroken.launch(2);
  expect_ending(
      broken.launch(2, {"every=7", "die=9"},
                    {"--max-restarts", "1", "--snapshot-percent", "0", "--backend", "gloo"}),
      0, {"restarting", "after step 7."});
  broken.expect_same_bits_as(unbroken);
}

TEST(Resume, TheSeedIsTheCheckpointsAndARunThatIsOverStaysOver) {
  const ResumableRun run;
  const auto all = samples_in(ResumableRun().launch(2, {"list"}).output);
  run.launch(2, {}, {"--max-steps", "3"});
  EXPECT_EQ(samples_in(run.launch(2, {"list", "seed=9"}).output),
            std::vector(all.begin() + 36, all.end()));
  const auto again = run.launch(2, {"list"});
  expect_ending(again, 0, {"after step 21.", "step-00000021.1"});
  EXPECT_THAT(samples_in(again.output), testing::IsEmpty());
}

TEST(Resume, AtOtherSizesNoSampleIsRepeatedOrSkipped) {
  const auto expected = samples_in(ResumableRun().launch(1, {"list"}).output);
  ASSERT_EQ(expected.size(), 3 * 74);
  const ResumableRun run;
  std::string output = run.launch(2, {"list"}, {"--max-steps", "3"}).output;
  output += run.launch(3, {"list", "local"}, {"--max-steps", "9"}).output;
  output += run.launch(1, {"list", "batch=5"}, {"--max-steps", "13"}).output;
  output += run.launch(4, {"list", "batch=30"}).output;
  EXPECT_EQ(samples_in(output), expected);
  EXPECT_THAT(output, HasSubstr("after step 3 at a world size of 2."));
  EXPECT_THAT(output, HasSubstr("tracked per rank"));
}

TEST(Resume, MetricsGoOnAtTheirPace) {
  const ResumableRun run;
  run.launch(2, {}, {"--max-steps", "3"});
  EXPECT_THAT(run.launch(2, {}, {"--log-every", "10"}).output,
              testing::ContainsRegex("step 10  loss.*step 20  loss"));
}

TEST(Resume, AnotherModelIsRefusedOnceWithWhatDiffers) {
  const ResumableRun run;
  run.launch(2);
  const auto result = run.launch(2, {"classes=4"}, {"--max-restarts", "2"});
  expect_ending(result, 1,
                {"nothing was restored",
                 "'model/5.weight' is Float [3, 16] in the checkpoint and Float [4, 16] here"});
  EXPECT_EQ(count_of(result.output, "root cause"), 1);
}

TEST(Resume, ATrainerThatFailsOrExitsStillFinishesItsLastSave) {
  const ResumableRun failed;
  expect_ending(failed.launch(3, {"every=5", "throw=5"}, {}, failed.with_fault("2 1 slow")), 1,
                {"root cause: rank 2", "a bug"});
  EXPECT_THAT(failed.names(), ElementsAre("step-00000005"));
  const ResumableRun exited;
  EXPECT_EQ(exited.launch(3, {"exit"}, {}, exited.with_fault("1 1 slow")).code, 0);
  EXPECT_THAT(exited.names(), ElementsAre("step-00000021"));
}

TEST(Resume, TheFirstFormatStillOpens) {
  const auto result = launch(scenario(
      2, {"every_kind_of_state", DDPLAUNCH_SOURCE_DIR "/tests/fixtures/checkpoint-v1", "read"}));
  expect_ending(result, 0,
                {"rank 0: step 1 weight 0.495 mean 0.0792684 moment 0.599962 of 1 lr 0.125 sample "
                 "2 draws 318 432 1.5 -2.5 caf\u00e9 10 best 1",
                 "rank 1: step 1 weight 0.495 mean 0.0468635 moment 0.599962 of 1 lr 0.125 sample "
                 "9 draws 658 432 1.5 -2.5 caf\u00e9 11 best 1"});
}

TEST(Resume, TheSecondFormatStillOpens) {
  const char* fixture = DDPLAUNCH_SOURCE_DIR "/tests/fixtures/checkpoint-v2";
  for (const auto& [ranks, mode] : {std::pair(1, "whole"), {2, "both"}}) {
    expect_ending(launch(scenario(ranks, {"sharded_training", fixture, mode, "3", "read"})), 0,
                  {"after step 2", "output 7.58204092 scale 131072.00000000"});
  }
}

TEST(Resume, TheThirdFormatStillOpens) {
  const char* fixture = DDPLAUNCH_SOURCE_DIR "/tests/fixtures/checkpoint-v3";
  for (const auto& [ranks, mode] : {std::pair(1, "whole"), {2, "sharded"}}) {
    expect_ending(launch(scenario(ranks, {"frozen_base", fixture, mode, "read"})), 0,
                  {"after step 2", "output -0.8441"});
  }
  expect_ending(Job({built("bin/ddplaunch"), "inspect", fixture}).finish(), 0,
                {"whole (without 1 frozen tensor)"});
}

TEST(SimulatedResume, ACheckpointOfOneRankOnTheCpuLandsOnEachRanksDevice) {
  const ResumableRun run;
  run.launch(1, {}, {"--max-steps", "9"});
  const auto result =
      Rig::simulated().launch(run.arguments(3, {}, {"--devices", "3,1,2", "--strict-placement"}));
  expect_ending(result, 0, {"after step 9 at a world size of 1.", "step-00000021"});
  expect_ending(run.launch(2), 0, {"after step 21 at a world size of 3."});
}

}  // namespace
