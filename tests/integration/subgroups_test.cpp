// A wrong order or a hang names the group and the absent rank, on one node and across nodes.

#include <gmock/gmock.h>

#include "tests/integration/nodes.h"

namespace {

using testing::ContainsRegex;

JobResult use_subgroups(const std::string& mistake, const std::vector<std::string>& flags = {}) {
  return launch(scenario(4, {"subgroups", mistake}, flags));
}

// Each subgroup has one rank on each node.
JobResult use_subgroups_on_two_nodes(const std::string& mistake) {
  const Launchers nodes("2", {"--hang-timeout", "4s"});
  Job first = nodes.start(0, scenario(2, {"subgroups", mistake}));
  Job second = nodes.start(1, scenario(2, {"subgroups", mistake}));
  second.finish();
  return first.finish();
}

TEST(Subgroups, MembersOfOneGroupMustMakeTheSameCalls) {
  for (const char* backend : {"shm", "gloo"}) {
    expect_refusal(
        use_subgroups("other_call", {"--backend", backend}), 1,
        {"out of step", "rank 3 is in all_reduce (sum) of 20001 x Float in rank 3's subgroup 1",
         "rank 1 is in all_reduce (max) of 20001 x Float in rank 3's subgroup 1"});
  }
  expect_ending(use_subgroups_on_two_nodes("other_call"), 1,
                {"the members of a group have made different collective calls"});
}

TEST(Subgroups, TwoRanksInDifferentGroupsAreNamed) {
  expect_refusal(use_subgroups("other_group"), 1,
                 {"rank 1 is in barrier in rank 1's subgroup 2",
                  "rank 3 is in all_reduce (sum) of 20001 x Float in rank 3's subgroup 1"});
  expect_ending(use_subgroups_on_two_nodes("other_group"), 124,
                {"rank 1 waits for rank 3 in barrier in rank 1's subgroup 2",
                 "rank 3 waits for rank 1 in all_reduce (sum) of 20001 x Float in rank 3's sub"});
}

TEST(Subgroups, ARankThatHasEndedIsNamed) {
  expect_ending(use_subgroups("return"), 1, {"rank 3 has ended, but"});
}

// The stuck rank has made more calls than two of the ranks that wait for it.
TEST(Subgroups, AHangIsBlamedOnTheRankThatIsBehindInItsGroup) {
  for (const char* backend : {"shm", "gloo"}) {
    const auto result = use_subgroups("hang", {"--hang-timeout", "4s", "--backend", backend});
    EXPECT_EQ(result.code, 124);
    EXPECT_THAT(result.output,
                ContainsRegex("root cause: rank 3 on [^ ]+ is stuck after all_reduce .* "
                              "subgroup 1, at step 0, and the others wait for it, "
                              "as rank 1 does in .* subgroup 1"));
  }
}

TEST(Subgroups, BothEndsOfAMessageMustAgree) {
  expect_ending(use_subgroups("other_message"), 1,
                {"rank 3 sends [2, 3] of Long on the host, but receive got [20001] of Float"});
  expect_ending(use_subgroups("no_sender", {"--hang-timeout", "4s"}), 124,
                {"rank 1 on", "is stuck in a receive from rank 3 in rank 3's subgroup 1"});
}

}  // namespace
