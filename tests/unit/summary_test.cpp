#include "launcher/report/summary.h"

#include <gmock/gmock.h>

#include <csignal>

namespace ddplaunch {
namespace {

TEST(Summary, HasTheCauseItsEvidenceAndTheOtherRanks) {
  const RankExited crash{.rank = 2,
                         .signal = SIGSEGV,
                         .step = 7,
                         .stderr_tail = "10%\r90%\r\n\nlast",
                         .crash_stack = "f\ng\n"};
  Outcome outcome{.blamed = crash, .exits = {{.rank = 0, .code = 1, .lost_a_peer = true}, crash}};
  for (const int rank : {5, 1, 3, 4}) {
    outcome.exits.push_back({.rank = rank, .signal = SIGTERM, .after_our_signal = true});
  }
  EXPECT_EQ(summarize(outcome, "node"),
            "root cause: rank 2 on node died of SIGSEGV after step 7.\n"
            "  stack:\n    f\n    g\n"
            "  rank 2's last lines on stderr:\n    90%\n    last\n"
            "  rank 0 failed because of it; ddplaunch stopped ranks 1, 3-5 because of it.");
}

TEST(Summary, BlamesAHangOnTheRankThatTheOthersWaitFor) {
  const RankState waiting{0, {5, "barrier", true}};
  const auto blame = [&](const RankState& other) {
    return headline({.hang = find_stuck_ranks({waiting, other})}, "node");
  };
  EXPECT_EQ(blame({1, {4, "broadcast", false, 3}}),
            "rank 1 on node is stuck after broadcast, at step 3, and the others wait for it.");
  EXPECT_EQ(blame({1, {5, "barrier", false}}),
            "rank 1 on node is stuck after barrier, at step 0, and the others wait for it.");
  EXPECT_EQ(blame({1, {6, "sum", true}, true}),
            "rank 1 on node is stopped in sum, at step 0, and the others wait for it.");
  EXPECT_EQ(blame({1, {}}),
            "rank 1 on node is stuck before joining the job, and the others wait for it.");
  EXPECT_EQ(blame({1, {5, "barrier", true}}),
            "rank 0 on node is stuck in barrier, at step 0, like rank 1.");
}

TEST(Summary, AGpuThatIsBehindIsBlamedWhateverTheHostsDo) {
  // Rank 0 waits for its GPU, which waits in call 7 for the GPU of rank 2.
  const std::vector<RankState> ranks{
      {0, {.calls = 8, .last_call = "sum"}},
      {1, {.calls = 9, .waiting = true, .unreached_call = 8}},
      {2, {.calls = 9, .waiting = true, .step = 4, .unreached_call = 7}}};
  EXPECT_EQ(headline({.hang = find_stuck_ranks(ranks)}, "node"),
            "rank 2 on node is stuck in work that it has queued on its GPU, at step 4 or before, "
            "and the others wait for it.");
  EXPECT_EQ(find_behind(ranks, {.calls = 7}), 2);
}

TEST(Summary, CallsAreComparedOnlyWithinAGroup) {
  // Rank 0 has made the fewest calls, but it waits in the world group for ranks 1 and 2.
  const proto::GroupId pair = proto::group_id(1, 1);
  const std::vector<RankState> ranks{
      {0, {.calls = 4, .waiting = true}},
      {1, {.calls = 9, .waiting = true, .group = pair, .reached_in_other_groups = {{0, 3}}}},
      {2, {.calls = 8, .waiting = true, .group = pair, .reached_in_other_groups = {{0, 3}}}}};
  const Hang hang = find_stuck_ranks(ranks);
  ASSERT_EQ(hang.stuck_ranks.size(), 1);
  EXPECT_EQ(hang.stuck_ranks[0].rank, 2);
  EXPECT_EQ(find_behind(ranks, ranks[1].progress), 2);
  EXPECT_EQ(find_behind(ranks, {.calls = 20, .group = proto::group_id(1, 0)}), std::nullopt);
}

TEST(Summary, ADeadlockNamesOnlyTheRanksOfItsCircle) {
  const auto in_pair = [](int own, int other) -> proto::Progress {
    return {.calls = 1,
            .waiting = true,
            .group = proto::group_id(own, 1),
            .reached_in_other_groups = {{0, 3}, {proto::group_id(other, 1), 0}}};
  };
  const Hang hang = find_stuck_ranks({{0, {.calls = 4, .waiting = true}},
                                      {1, in_pair(1, 2)},
                                      {2, in_pair(2, 3)},
                                      {3, in_pair(3, 1)}});
  EXPECT_TRUE(hang.is_deadlock);
  EXPECT_THAT(hang.stuck_ranks, testing::ElementsAre(testing::Field(&RankState::rank, 1),
                                                     testing::Field(&RankState::rank, 3),
                                                     testing::Field(&RankState::rank, 2)));
}

}  // namespace
}  // namespace ddplaunch
