#pragma once

#include <chrono>
#include <cstdint>
#include <set>
#include <variant>
#include <vector>

#include "launcher/supervisor/outcome.h"

// The launcher's policy. It makes no system call: events go in and actions come out.
namespace ddplaunch {

struct Policy {
  int ranks = 1;
  int max_restarts = 0;
  // From asking ranks to stop until killing them.
  std::chrono::milliseconds stop_grace = std::chrono::seconds(30);
  std::chrono::milliseconds failure_grace = std::chrono::seconds(10);
};

using proto::StopRequested;
struct TimerExpired {};
// `culprit` had not reached the collective in which `reporter` failed.
struct FoundBehind {
  int reporter = 0;
  int culprit = 0;
};
// A new node wants to join the running job.
struct NodeArrived {
  bool ranks_are_trainers = false;
};
using Event =
    std::variant<RankExited, StopRequested, TimerExpired, Hang, FoundBehind, NodeLost, NodeArrived>;

struct SignalRanks {
  int signal = 0;
  bool operator==(const SignalRanks&) const = default;
};
// Asks trainers to save and exit at their next step, so that a new node can join. Trainers that
// cannot save keep running.
struct AskToRegroup {
  bool operator==(const AskToRegroup&) const = default;
};
// Replaces any timer that is running.
struct StartTimer {
  std::chrono::milliseconds duration{};
  bool operator==(const StartTimer&) const = default;
};
// Restart and Finish end an attempt and its timer. outcome() stays valid until the next event.
struct Restart {
  bool is_membership_change = false;  // Such a restart does not count toward max_restarts.
  bool operator==(const Restart&) const = default;
};
struct Finish {
  bool operator==(const Finish&) const = default;
};
using Action = std::variant<SignalRanks, AskToRegroup, StartTimer, Restart, Finish>;

class Supervisor {
 public:
  explicit Supervisor(const Policy& policy);

  std::vector<Action> handle(const Event& event);

  // Call before an attempt's first event.
  void set_ranks(int ranks);

  // A new leader goes on from the count of the old one.
  void set_restarts(int restarts) { restarts_ = restarts; }
  int restarts() const { return restarts_; }
  const Outcome& outcome() const { return outcome_; }

 private:
  enum class Phase : std::uint8_t {
    kRunning,
    kAwaitingCause,  // A rank has lost a peer. Wait for that peer's exit, which shows the cause.
    kStopping,
    kKilling,
    kRestarted,
    kFinished,
  };

  void begin_attempt();
  std::vector<Action> on(RankExited exit);
  std::vector<Action> on(const StopRequested& stop);
  std::vector<Action> on(const TimerExpired& expired);
  std::vector<Action> on(const Hang& hang);
  std::vector<Action> on(const FoundBehind& found);
  std::vector<Action> on(const NodeLost& lost);
  std::vector<Action> on(const NodeArrived& arrived);
  bool is_regrouping() const;
  std::vector<Action> signal_ranks(int signal, std::chrono::milliseconds grace);
  bool has_its_own_cause(const RankExited& exit) const;

  Policy policy_;
  int restarts_ = 0;
  bool stop_was_requested_ = false;
  bool has_asked_to_regroup_ = false;
  bool has_signalled_to_regroup_ = false;
  Phase phase_ = Phase::kRunning;
  std::set<int> live_;
  std::set<int> signals_sent_;
  Outcome outcome_;
};

}  // namespace ddplaunch
