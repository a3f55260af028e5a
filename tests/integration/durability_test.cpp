// Whatever happens during a save or after it, no broken checkpoint is ever taken for a whole one.

#include <fmt/format.h>

#include <boost/json/parse.hpp>
#include <csignal>

#include "tests/integration/resumable_job.h"

namespace {

namespace fs = std::filesystem;
using testing::ContainsRegex;
using testing::ElementsAre;

void replace_byte(const fs::path& file, std::streamoff from_the_end, char byte) {
  std::fstream(file, std::ios::in | std::ios::out | std::ios::binary)
      .seekp(-from_the_end, std::ios::end)
      .put(byte);
}

std::vector<std::string> all_in(const fs::path& directory) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(directory)) names.insert(entry.path().filename());
  return {names.begin(), names.end()};
}

// The job has step 3 on disk, saves step 5, and is to remove step 3 then.
class SecondSave : public testing::TestWithParam<int> {
 protected:
  SecondSave() {
    before_.launch(2, {}, {"--max-steps", "3"});
    after_.launch(2, {}, {"--max-steps", "5"});
  }

  JobResult save(const ResumableRun& run, const std::string& fault) const {
    if (!exists(run.directory())) {
      create_directories(run.directory());
      copy(before_.directory(), run.directory(), fs::copy_options::recursive);
    }
    return run.launch(2, {"keep=1"}, {"--max-steps", "5"}, run.with_fault(fault));
  }

  int disk_calls() const {
    return count_of(save(ResumableRun(), "").output, fmt::format("disk: {} ", GetParam()));
  }

  ResumableRun before_;
  ResumableRun after_;
};
INSTANTIATE_TEST_SUITE_P(OnRank, SecondSave, testing::Values(0, 1));

TEST_P(SecondSave, SurvivesAKillBeforeEachCallToTheDisk) {
  const int calls = disk_calls();
  ASSERT_GE(calls, GetParam() == 0 ? 18 : 6);
  for (int call = 1; call <= calls; ++call) {
    SCOPED_TRACE(call);
    const ResumableRun run;
    EXPECT_EQ(save(run, fmt::format("{} {} kill", GetParam(), call)).code, 128 + SIGKILL);
    expect_ending(run.inspect(), 0, {"whole"});
    expect_ending(save(run, ""), 0, {"resumed from"});
    run.expect_same_bits_as(after_);
    EXPECT_THAT(all_in(run.directory()),
                testing::Each(testing::Not(testing::StartsWith(".unfinished"))));
  }
}

TEST_P(SecondSave, LeavesTheOneBeforeWhenTheDiskIsFull) {
  for (const int call : GetParam() == 0 ? std::vector{1, 3, 4, 8, 11} : std::vector{1, 6}) {
    SCOPED_TRACE(call);
    const ResumableRun run;
    expect_ending(save(run, fmt::format("{} {} full", GetParam(), call)), 1,
                  {fmt::format("step 5 was not saved: on rank {}", GetParam()), "No space left"});
    EXPECT_THAT(all_in(run.directory()), ElementsAre(".lock", "step-00000003"));
    EXPECT_EQ(run.inspect().code, 0);
  }
}

TEST(Durability, ACheckpointIsOnDiskBeforeItHasItsNameAndOldOnesGoAfterThat) {
  const ResumableRun run;
  run.launch(1, {}, {"--max-steps", "1"});
  const auto output = run.launch(1, {"keep=1"}, {"--max-steps", "2"}, run.with_fault("")).output;
  std::string calls;
  for (const char* call :
       {"fsync [^\n]*/shared-00000.safetensors", "fsync [^\n]*/rank-00000.safetensors",
        "fsync [^\n]*/manifest.json", "fsync ./.unfinished-[0-9a-f]+-1", "rename ./step-00000002",
        "fsync .", "rename ./.unfinished-step-00000001"}) {
    calls += fmt::format("disk: 0 {}\n.*", call);
  }
  EXPECT_THAT(output, ContainsRegex(calls));
}

TEST(Durability, TrainingGoesOnBesideAWriteAndLearnsOfItsFailure) {
  const ResumableRun slow;
  Job job(ddplaunch_with(slow.arguments(2, {"every=1000", "stick=1500", "epochs=1000"})),
          slow.with_fault("1 2 stall"));
  job.await("stuck");
  EXPECT_THAT(slow.names(), testing::IsEmpty());

  const ResumableRun full;
  const auto result =
      full.launch(2, {"every=1000", "epochs=1000"}, {}, full.with_fault("1 2 full"));
  expect_ending(result, 1, {"step 1000 was not saved"});
  EXPECT_LT(number_after(result.output, "after step "), 2000) << "It waited for the next save.";
}

TEST(Durability, ADamagedCheckpointIsNamedLeftAndPassedOver) {
  const ResumableRun unbroken;
  unbroken.launch(2);
  const std::map<std::string, std::function<void(const fs::path&)>> damages{
      {"does not match its checksum",
       [](const auto& at) { replace_byte(at / "shared-00001.safetensors", 9, '~'); }},
      {"has 100 bytes",
       [](const auto& at) { fs::resize_file(at / "rank-00001.safetensors", 100); }},
      {"No such file", [](const auto& at) { fs::remove(at / "shared-00000.safetensors"); }},
      {"manifest.json is malformed",
       [](const auto& at) { replace_byte(at / "manifest.json", 2, '~'); }}};
  for (const auto& [finding, damage] : damages) {
    const ResumableRun run;
    run.launch(2, {"every=4"}, {"--max-steps", "8"});
    damage(run.directory() / "step-00000008");
    const auto inspected = run.inspect();
    expect_ending(inspected, 1, {finding});
    EXPECT_THAT(
        inspected.output,
        ContainsRegex("step-00000008 [^\n]* damaged.*step-00000004 +4 +2 +[0-9.]+ KiB .* whole"));
    expect_ending(run.launch(2, {"every=4", "keep=2"}), 0,
                  {"step-00000008 is damaged", finding, "after step 4."});
    EXPECT_THAT(run.names(), ElementsAre("step-00000021", "step-00000020", "step-00000008"));
    run.expect_same_bits_as(unbroken);
  }
}

TEST(Durability, WithNoGoodCheckpointTheJobFailsAndTouchesNothing) {
  const ResumableRun run;
  run.launch(2, {}, {"--max-steps", "3"});
  replace_byte(run.directory() / "step-00000003/rank-00001.safetensors", 1, '~');
  const auto result = run.launch(1, {}, {"--max-restarts", "3"});
  expect_ending(result, 1, {"no checkpoint in", "is whole", "move them away"});
  EXPECT_EQ(count_of(result.output, "root cause"), 1);
  EXPECT_THAT(run.names(), ElementsAre("step-00000003"));
}

TEST(Durability, ALaterReleasesCheckpointIsNotPassedOver) {
  const ResumableRun run;
  run.launch(1, {"every=1"}, {"--max-steps", "2"});
  std::ofstream(run.directory() / "step-00000002/manifest.json") << R"({"version": 5})";
  expect_ending(run.launch(2), 2, {"format is version 5", "Use the ddplaunch that wrote it"});
  expect_ending(run.inspect(), 1, {"unknown: its format is version 5"});
}

TEST(Durability, AnEarlierRunIsNotPushedOutByOneThatForgetsToRestore) {
  const ResumableRun run;
  run.launch(2);
  expect_ending(run.launch(2, {"no_restore", "every=15"}), 2, {"after step 1:", "Call restore()"});
}

TEST(Durability, OneJobWritesAtATimeAndAnotherMayRead) {
  const ResumableRun run;
  Job first(ddplaunch_with(run.arguments(2, {"every=5", "stick=6"})));
  const long holder = number_after(first.await("saved "), "rank 0 is process ");
  expect_ending(run.launch(2), 1,
                {fmt::format("another job (process {} on", holder), ".read_only"});
  expect_ending(run.launch(3, {"read_only"}), 0, {"after step 5"});
  first.signal(SIGKILL);
  first.finish();
  expect_ending(run.launch(2), 0, {"after step 5"});
}

TEST(Durability, AJobThatHasLostItsLockAddsNothing) {
  const ResumableRun run;
  Job job(ddplaunch_with(run.arguments(2, {"epochs=999999"})));
  job.await("is process", 2);
  std::ofstream(run.directory() / ".lock") << "0123456789abcdef (process 1 on another host)";
  job.signal(SIGUSR1);
  expect_ending(job.finish(), 1, {"another job has taken over"});
  EXPECT_THAT(all_in(run.directory()), ElementsAre(".lock"));
}

TEST(Durability, ADirectoryThatARankCannotSeeIsAnErrorAtTheStart) {
  const ResumableRun run;
  expect_refusal(run.launch(2, {"apart"}), 2, {"to rank 1 on", "that all nodes share"});
  // A local disk has a directory of that name on every node, and perhaps an old lock in it.
  fs::copy(run.directory().string() + "0", run.directory().string() + "1");
  expect_refusal(run.launch(2, {"apart"}), 2, {"to rank 1 on"});
  expect_refusal(run.launch(2, {"read_only"}), 2, {"finds no directory"});
  std::ofstream(run.directory()) << "a file";
  expect_refusal(run.launch(2), 2, {"cannot create"});
}

TEST(Inspect, TakesOneCheckpointAndSpeaksJson) {
  const auto inspect = [](std::vector<std::string> words) {
    words.insert(words.begin(), {built("bin/ddplaunch"), "inspect"});
    return Job(words).finish();
  };
  const std::string fixture = DDPLAUNCH_SOURCE_DIR "/tests/fixtures/checkpoint-v1";
  expect_refusal(inspect({fixture}), 0, {"step-00000001", "best-1", "whole (value 0.25)"});
  const auto best = boost::json::parse(inspect({"--json", fixture + "/best-1/"}).output);
  EXPECT_EQ(best.at("name"), "best-1");
  EXPECT_EQ(best.at("integrity"), "whole");
  EXPECT_EQ(best.at("step"), 1);
  EXPECT_EQ(best.at("best"), 0.25);
  expect_refusal(inspect({fixture + "/none"}), 2, {"No such file"});
  expect_refusal(inspect({fixture + "/.."}), 1, {"holds no checkpoints"});
  expect_refusal(inspect({}), 2, {"name the checkpoints' directory"});
}

TEST(Inspect, SurvivesAnyTime) {
  const ScratchDir dir;
  dir.write("manifest.json",
            R"({"version": 1, "step": 1, "world_size": 1, "time": 9223372036854775807,
                                 "files": [{"name": "shared-0", "bytes": 1, "xxh3": ""}]})");
  expect_refusal(Job({built("bin/ddplaunch"), "inspect", dir.path()}).finish(), 1, {"damaged"});
}

}  // namespace
