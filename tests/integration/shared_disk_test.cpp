// What shared file systems sometimes do costs neither a save nor the job.

#include <fmt/format.h>

#include <csignal>

#include "tests/integration/resumable_job.h"

namespace {

class SharedDisk : public testing::Test {
 protected:
  SharedDisk() { unbroken_.launch(2, {}, {"--max-steps", "5"}); }

  static JobResult go_on(const ResumableRun& run, const char* last_step, const std::string& fault,
                         const ResumableRun::Words& wishes = {"keep=1"}) {
    return run.launch(2, wishes, {"--max-steps", last_step}, run.with_fault(fault));
  }

  ResumableRun unbroken_;
};

TEST_F(SharedDisk, AnyOneCallOfASaveMayFail) {
  for (const int rank : {0, 1}) {
    const ResumableRun counted;
    const int calls = count_of(go_on(counted, "5", "").output, fmt::format("disk: {} ", rank));
    ASSERT_GE(calls, 6);
    for (int call = 1; call <= calls; ++call) {
      const ResumableRun run;
      const std::string fault =
          fmt::format("{} {} {}", rank, call, call % 2 == 0 ? "stale" : "eio");
      SCOPED_TRACE(fault);
      expect_ending(go_on(run, "5", fault), 0, {"fault!"});
      run.expect_same_bits_as(unbroken_);
      EXPECT_EQ(run.inspect().code, 0);
    }
  }
}

TEST_F(SharedDisk, ARankMaySeeEachNameLateAndAReadMayFail) {
  for (const char* fault : {"1 0 late", "0 0 unreadable_once", "1 0 unreadable_once"}) {
    SCOPED_TRACE(fault);
    const ResumableRun run;
    go_on(run, "3", "");
    const JobResult result = go_on(run, "5", fault);
    expect_ending(result, 0, {"fault!", "after step 3"});
    EXPECT_EQ(count_of(result.output, "damaged"), 0) << result.output;
    run.expect_same_bits_as(unbroken_);
  }
}

TEST_F(SharedDisk, WhereFoldersCannotBeRenamedAKillAtAnyPointIsSafe) {
  const ResumableRun before;
  expect_ending(go_on(before, "3", "0 0 no_renames"), 0, {"fault!"});
  for (int call = 1;; call += 2) {
    SCOPED_TRACE(call);
    const ResumableRun run;
    create_directories(run.directory());
    copy(before.directory(), run.directory(), std::filesystem::copy_options::recursive);
    const int code = go_on(run, "5", fmt::format("0 {} no_renames", call)).code;
    expect_ending(run.inspect(), 0, {"whole"});
    expect_ending(go_on(run, "5", "0 0 no_renames"), 0, {"resumed from"});
    run.expect_same_bits_as(unbroken_);
    if (code != 0) continue;
    EXPECT_GT(call, 15);
    EXPECT_EQ(std::distance(std::filesystem::directory_iterator(run.directory()), {}), 2);
    break;
  }
}

TEST_F(SharedDisk, LoweringKeepMakesRoom) {
  const ResumableRun run;
  expect_ending(go_on(run, "5", "0 0 room_for_3", {"every=1", "keep=3"}), 1,
                {"step 4 was not saved", "lowering .keep"});
  expect_ending(go_on(run, "5", "0 0 room_for_3", {"every=1", "keep=2"}), 0, {"after step 3"});
  run.expect_same_bits_as(unbroken_);
}

TEST(UnreadableBest, IsNotReplacedByAWorseOne) {
  const ResumableRun run;
  const auto offer = [&](const char* value, const char* fault) {
    return launch(scenario(2, {"offers_a_best", run.directory(), value}), run.with_fault(fault));
  };
  offer("1", "");
  expect_ending(offer("2", "1 0 unreadable_once"), 0, {"fault!"});
  expect_ending(offer("2", "1 0 forbidden"), 1, {"Permission denied", "may be whole"});
  expect_ending(run.inspect(), 0, {"best-1", "(value 1)"});
}

}  // namespace
