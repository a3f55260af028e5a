#include "launcher/supervisor/supervisor.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <csignal>
#include <random>

namespace ddplaunch {
namespace {

using namespace std::chrono_literals;
using testing::Contains;
using testing::ElementsAre;
using testing::IsEmpty;

RankExited lost_peer(int rank) { return {.rank = rank, .code = 1, .lost_a_peer = true}; }

auto signals_then_waits(int signal, std::chrono::milliseconds grace) {
  return ElementsAre(Action(SignalRanks{signal}), Action(StartTimer{grace}));
}

TEST(Supervisor, SucceedsWhenEveryRankHas) {
  Supervisor supervisor({.ranks = 2, .max_restarts = 3});
  EXPECT_THAT(supervisor.handle(RankExited{.rank = 1}), IsEmpty());
  EXPECT_THAT(supervisor.handle(RankExited{.rank = 0}), ElementsAre(Action(Finish{})));
  EXPECT_EQ(supervisor.outcome().exit_code(), 0);
}

TEST(Supervisor, AsksThenKillsAfterTheFirstFailure) {
  Supervisor supervisor({.ranks = 3});
  EXPECT_THAT(supervisor.handle(RankExited{.rank = 1, .code = 7}),
              signals_then_waits(SIGTERM, 10s));
  EXPECT_THAT(supervisor.handle(RankExited{.rank = 0, .code = 9}), IsEmpty());
  EXPECT_THAT(supervisor.handle(TimerExpired{}), Contains(Action(SignalRanks{SIGKILL})));
  supervisor.handle(RankExited{.rank = 2, .signal = SIGKILL});
  EXPECT_EQ(supervisor.outcome().exit_code(), 7);
}

TEST(Supervisor, ForwardsEachStopSignalOnceAndKeepsTheFirstGraceAndCode) {
  Supervisor supervisor({.ranks = 1});
  EXPECT_THAT(supervisor.handle(StopRequested{SIGINT}), signals_then_waits(SIGINT, 30s));
  EXPECT_THAT(supervisor.handle(StopRequested{SIGINT}), IsEmpty());
  EXPECT_THAT(supervisor.handle(StopRequested{SIGTERM}), ElementsAre(Action(SignalRanks{SIGTERM})));
  EXPECT_THAT(supervisor.handle(StopRequested{SIGKILL}), Contains(Action(SignalRanks{SIGKILL})));
  supervisor.handle(RankExited{.rank = 0, .signal = SIGKILL});
  EXPECT_EQ(supervisor.outcome().exit_code(), 128 + SIGINT);
}

TEST(Supervisor, TreatsADeathByTheSchedulersSignalAsAStop) {
  Supervisor supervisor({.ranks = 2, .max_restarts = 1});
  supervisor.handle(RankExited{.rank = 0, .signal = SIGTERM});
  supervisor.handle(StopRequested{SIGTERM});
  EXPECT_THAT(supervisor.handle(RankExited{.rank = 1, .signal = SIGTERM}),
              ElementsAre(Action(Finish{})));
  EXPECT_EQ(supervisor.outcome().root_cause(), std::nullopt);
}

TEST(Supervisor, EndsAHangEvenIfARankCannotBeKilled) {
  Supervisor supervisor({.ranks = 2, .max_restarts = 1});
  EXPECT_THAT(supervisor.handle(Hang{}), signals_then_waits(SIGTERM, 10s));
  supervisor.handle(RankExited{.rank = 0, .signal = SIGTERM});
  supervisor.handle(TimerExpired{});
  EXPECT_THAT(supervisor.handle(TimerExpired{}), ElementsAre(Action(Finish{})));
  EXPECT_EQ(supervisor.outcome().exit_code(), 124);
}

TEST(Supervisor, WaitsForTheCauseOfALostConnectionButNotForEver) {
  Supervisor supervisor({.ranks = 2});
  EXPECT_THAT(supervisor.handle(lost_peer(0)), ElementsAre(Action(StartTimer{3s})));
  EXPECT_THAT(supervisor.handle(TimerExpired{}), signals_then_waits(SIGTERM, 10s));
  supervisor.handle(RankExited{.rank = 1, .code = 143});
  EXPECT_EQ(supervisor.outcome().exit_code(), 1);
}

TEST(Supervisor, RetriesOnlyFailuresThatMayBeTemporary) {
  const auto after = [](const RankExited& exit) {
    return Supervisor({.max_restarts = 1}).handle(exit);
  };
  EXPECT_THAT(after({.code = 1}), ElementsAre(Action(Restart{})));
  EXPECT_THAT(after({.signal = SIGKILL}), ElementsAre(Action(Restart{})));
  for (const int code : {2, 75, 126, 127}) {
    EXPECT_THAT(after({.code = code}), ElementsAre(Action(Finish{})));
  }
  EXPECT_THAT(after({.code = 1, .report = proto::Failure{.message = "", .permanent = true}}),
              ElementsAre(Action(Finish{})));
}

TEST(Supervisor, BlamesTheCauseInWhateverOrderRanksAreReaped) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<RankExited> exits{{.rank = 0, .code = 5}, lost_peer(1), lost_peer(2), {.rank = 3}};
    std::ranges::shuffle(exits, random);
    Supervisor supervisor({.ranks = 4});
    for (const RankExited& exit : exits) supervisor.handle(exit);
    ASSERT_EQ(supervisor.outcome().exit_code(), 5);
    ASSERT_EQ(supervisor.outcome().root_cause(), 0);
  }
}

TEST(Supervisor, BlamesALostNodeForWhatItsLossHasCaused) {
  const NodeLost lost{.node = 1, .first_rank = 1, .ranks = 2};
  for (const RankExited& first : {lost_peer(0), RankExited{.rank = 1, .signal = SIGKILL}}) {
    Supervisor supervisor({.ranks = 4});
    supervisor.handle(first);
    supervisor.handle(lost);
    supervisor.handle(lost_peer(0));
    EXPECT_THAT(supervisor.handle(lost_peer(3)), ElementsAre(Action(Finish{})));
    EXPECT_EQ(supervisor.outcome().exit_code(), 125);
  }
  Supervisor done_there({.ranks = 3});
  for (const int rank : {1, 2}) done_there.handle(RankExited{.rank = rank});
  EXPECT_THAT(done_there.handle(lost), IsEmpty());
}

TEST(Supervisor, MembershipChangeUsesNoRestartAndYieldsToAStop) {
  Supervisor supervisor({.ranks = 2});
  const auto regroups = ElementsAre(Action(Restart{.is_membership_change = true}));
  const RankExited saved{.code = 75, .saves_on_stop = true};
  supervisor.handle(NodeLost{.first_rank = 1, .enough_nodes_remain = true});
  EXPECT_THAT(supervisor.handle(lost_peer(0)), regroups);
  supervisor.set_ranks(1);
  EXPECT_THAT(supervisor.handle(NodeArrived{true}), ElementsAre(Action(AskToRegroup{})));
  EXPECT_THAT(supervisor.handle(saved), regroups);
  supervisor.handle(NodeArrived{true});
  supervisor.handle(StopRequested{SIGTERM});
  EXPECT_THAT(supervisor.handle(saved), ElementsAre(Action(Finish{})));
  EXPECT_EQ(supervisor.outcome().exit_code(), 75);
}

// Sends events to a Supervisor in a random order, and checks the actions that come back.
class RandomJob {
 public:
  explicit RandomJob(unsigned seed)
      : random_(seed),
        policy_{.ranks = 1 + pick(4), .max_restarts = pick(3)},
        supervisor_(policy_) {
    start();
  }

  void run() {
    for (int events = 0; !finished_; ++events) {
      ASSERT_LT(events, 1000);
      for (const Action& action : supervisor_.handle(next_event())) perform(action);
      // After any failure, a timer must be running, so that the job always ends.
      ASSERT_TRUE(finished_ || !troubled_ || timer_runs_);
    }
    ASSERT_EQ(supervisor_.outcome().exit_code() != 0, troubled_);
    ASSERT_THAT(supervisor_.handle(StopRequested{SIGTERM}), IsEmpty());
  }

 private:
  int pick(int choices) { return static_cast<int>(random_() % static_cast<unsigned>(choices)); }

  void start() {
    for (int rank = 0; rank < policy_.ranks; ++rank) live_.push_back(rank);
    troubled_ = timer_runs_ = false;
    sent_.clear();
  }

  Event next_event() {
    const int kind = pick(12);
    if (kind < 3 && std::exchange(timer_runs_, false)) return TimerExpired{};
    if (kind == 3) {
      troubled_ = stopped_ = true;
      return StopRequested{std::array{SIGINT, SIGTERM, SIGKILL, SIGPIPE}.at(pick(4))};
    }
    if (kind == 4) {
      troubled_ = true;
      return Hang{};
    }
    std::ranges::shuffle(live_, random_);
    RankExited exit{
        .rank = live_.back(), .code = pick(3) == 0 ? 1 + pick(3) : 0, .lost_a_peer = pick(2) == 0};
    live_.pop_back();
    troubled_ = troubled_ || exit.failed();
    return exit;
  }

  void perform(const Action& action) {
    if (const auto* signal = std::get_if<SignalRanks>(&action)) {
      ASSERT_TRUE(troubled_);
      ASSERT_FALSE(sent_.contains(SIGKILL));
      ASSERT_TRUE(sent_.insert(signal->signal).second);
    } else if (std::holds_alternative<StartTimer>(action)) {
      timer_runs_ = true;
    } else if (std::holds_alternative<Restart>(action)) {
      ASSERT_TRUE(live_.empty() && troubled_ && !stopped_);
      ASSERT_LE(++restarts_, policy_.max_restarts);
      start();
    } else {
      ASSERT_TRUE(live_.empty() || sent_.contains(SIGKILL));
      finished_ = true;
    }
  }

  std::mt19937 random_;
  Policy policy_;
  Supervisor supervisor_;
  std::vector<int> live_;
  std::set<int> sent_;
  int restarts_ = 0;
  bool troubled_ = false;
  bool stopped_ = false;
  bool timer_runs_ = false;
  bool finished_ = false;
};

TEST(Supervisor, KeepsItsPromisesUnderRandomOrdersOfEvents) {
  for (unsigned seed = 0; seed < 5000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomJob(seed).run();
  }
}

TEST(StallCounter, NeedsAWholeTimeoutWithoutChange) {
  StallCounter counter;
  for (const std::uint64_t progress : {1, 1, 1, 1, 2, 2, 2, 2}) {
    EXPECT_FALSE(counter.update(progress));
  }
  EXPECT_TRUE(counter.update(2));
  for (int poll = 0; poll < 9; ++poll) EXPECT_FALSE(counter.update(std::nullopt));
}

}  // namespace
}  // namespace ddplaunch
