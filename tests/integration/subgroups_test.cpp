// The order check and the blame for a hang are kept for each process group.

#include <gmock/gmock.h>

#include "tests/support/job.h"

namespace {

class Subgroups : public testing::TestWithParam<const char*> {
 protected:
  static JobResult run(const std::string& mistake, const std::string& hang_timeout = "10m") {
    return launch({"--nproc", "4", "--backend", GetParam(), "--hang-timeout", hang_timeout,
                   built("tests/subgroups"), mistake});
  }
};
INSTANTIATE_TEST_SUITE_P(On, Subgroups, testing::Values("shm", "gloo"),
                         [](const auto& test) { return std::string(test.param); });

TEST_P(Subgroups, MayMakeDifferentCalls) {
  const auto result = run("none");
  EXPECT_EQ(result.code, 0) << result.output;
  for (const char* line :
       {"rank 0 is number 1 and has 3 and 99\n", "rank 1 is number 1 and has 96 and 99\n",
        "rank 2 is number 0 and has 3 and 99\n", "rank 3 is number 0 and has 96 and 99\n"}) {
    EXPECT_THAT(result.output, testing::HasSubstr(line));
  }
}

TEST_P(Subgroups, MembersOfOneGroupMayNot) {
  expect_refusal(run("other_call"), 1,
                 {"out of step", "rank 3 is in barrier in rank 3's subgroup 1",
                  "rank 1 is in all_reduce (max) of 20001 x Float in rank 3's subgroup 1"});
}

// The stuck rank has made more calls than two of the ranks that wait for it.
TEST_P(Subgroups, AHangIsBlamedOnTheRankThatIsBehindInItsGroup) {
  const auto result = run("hang", "4s");
  EXPECT_EQ(result.code, 124);
  EXPECT_THAT(result.output,
              testing::ContainsRegex("root cause: rank 3 on [^ ]+ is stuck after all_reduce .* "
                                     "subgroup 1, at step 0, and the others wait for it"));
}

}  // namespace
