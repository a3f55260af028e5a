#include "launcher/supervisor/supervisor.h"

#include <csignal>
#include <utility>

namespace ddplaunch {
namespace {

// Python closes its connections well before it exits, and our signal would hide its exit code.
constexpr std::chrono::milliseconds kRootCauseTimeout = std::chrono::seconds(3);
// A process that is stuck in a driver survives even SIGKILL.
constexpr std::chrono::seconds kRankKillTimeout(10);

}  // namespace

Supervisor::Supervisor(const Policy& policy) : policy_(policy) { begin_attempt(); }

void Supervisor::begin_attempt() {
  phase_ = Phase::kRunning;
  signals_sent_.clear();
  outcome_ = {};
  has_asked_to_regroup_ = has_signalled_to_regroup_ = false;
  live_.clear();
  for (int rank = 0; rank < policy_.ranks; ++rank) live_.insert(rank);
}

void Supervisor::set_ranks(int ranks) {
  policy_.ranks = ranks;
  begin_attempt();
}

std::vector<Action> Supervisor::handle(const Event& event) {
  if (phase_ == Phase::kFinished) return {};
  if (phase_ == Phase::kRestarted) begin_attempt();
  std::vector<Action> actions =
      std::visit([this](const auto& specific) { return on(specific); }, event);
  if (!live_.empty()) return actions;
  if (!stop_was_requested_ && is_regrouping()) {
    phase_ = Phase::kRestarted;
    return {Restart{.is_membership_change = true}};
  }
  if (!stop_was_requested_ && restarts_ < policy_.max_restarts && outcome_.is_worth_retrying()) {
    ++restarts_;
    phase_ = Phase::kRestarted;
    return {Restart{}};
  }
  phase_ = Phase::kFinished;
  return {Finish{}};
}

std::vector<Action> Supervisor::on(RankExited exit) {
  live_.erase(exit.rank);
  exit.after_our_signal = !signals_sent_.empty();
  outcome_.exits.push_back(exit);
  if (!exit.failed() || outcome_.stop_signal || outcome_.hang || outcome_.lost ||
      has_signalled_to_regroup_) {
    return {};
  }

  // A rank that lost its connection can end before the rank whose failure broke it.
  if (!outcome_.blamed || (outcome_.blamed->lost_a_peer && has_its_own_cause(exit))) {
    outcome_.blamed = exit;
  }
  if (!signals_sent_.empty()) return {};
  if (!outcome_.blamed->lost_a_peer) return signal_ranks(SIGTERM, policy_.failure_grace);
  if (phase_ == Phase::kAwaitingCause) return {};
  phase_ = Phase::kAwaitingCause;
  return {StartTimer{kRootCauseTimeout}};
}

std::vector<Action> Supervisor::on(const StopRequested& stop) {
  // A scheduler signals every process of a job, and a rank's death may reach us first.
  const bool is_the_cause = !outcome_.hang && !outcome_.lost &&
                            (!outcome_.blamed || outcome_.blamed->signal == stop.signal);
  if (is_the_cause && !outcome_.stop_signal) outcome_.stop_signal = stop.signal;
  stop_was_requested_ = true;
  return signal_ranks(stop.signal == SIGPIPE ? SIGTERM : stop.signal,
                      outcome_.stop_signal ? policy_.stop_grace : policy_.failure_grace);
}

std::vector<Action> Supervisor::on(const TimerExpired& /*expired*/) {
  if (phase_ == Phase::kAwaitingCause) return signal_ranks(SIGTERM, policy_.failure_grace);
  if (phase_ == Phase::kStopping) return signal_ranks(SIGKILL, {});
  if (phase_ == Phase::kKilling) {
    // Give up on ranks that survive SIGKILL. They still hold their GPUs, so do not restart.
    stop_was_requested_ = true;
    live_.clear();
  }
  return {};
}

std::vector<Action> Supervisor::on(const Hang& hang) {
  if (phase_ != Phase::kRunning) return {};
  outcome_.hang = hang;
  return signal_ranks(SIGTERM, policy_.failure_grace);
}

std::vector<Action> Supervisor::on(const FoundBehind& found) {
  auto& blamed = outcome_.blamed;
  if (blamed && blamed->rank == found.reporter && blamed->report) {
    blamed->report->culprit = found.culprit;
  }
  return {};
}

std::vector<Action> Supervisor::on(const NodeLost& lost) {
  const bool had_work = std::erase_if(live_, [&](int rank) { return lost.has(rank); }) > 0;
  // A dying node's ranks may exit before the node is lost, and other ranks may fail even sooner.
  const auto& blamed = outcome_.blamed;
  const bool explains =
      blamed ? blamed->lost_a_peer || (lost.has(blamed->rank) && blamed->signal == SIGKILL)
             : had_work;
  if (!explains || outcome_.stop_signal || outcome_.hang || outcome_.lost) return {};
  outcome_.lost = lost;
  outcome_.blamed.reset();
  return signal_ranks(SIGTERM, policy_.failure_grace);
}

std::vector<Action> Supervisor::on(const NodeArrived& arrived) {
  if (phase_ != Phase::kRunning) return {};
  if (arrived.ranks_are_trainers) {
    has_asked_to_regroup_ = true;
    return {AskToRegroup{}};
  }
  has_signalled_to_regroup_ = true;  // As torchrun does: only a trainer has steps to stop at.
  return signal_ranks(SIGTERM, policy_.stop_grace);
}

bool Supervisor::is_regrouping() const {
  if (outcome_.lost) return outcome_.lost->enough_nodes_remain;
  return has_signalled_to_regroup_ || (has_asked_to_regroup_ && outcome_.is_saved());
}

std::vector<Action> Supervisor::signal_ranks(int signal, std::chrono::milliseconds grace) {
  // Send each signal once. A repeat could interrupt the handler that is saving the rank's work.
  if (phase_ == Phase::kKilling || !signals_sent_.insert(signal).second) return {};
  if (signal == SIGKILL) {
    phase_ = Phase::kKilling;
    return {SignalRanks{signal}, StartTimer{kRankKillTimeout}};
  }
  if (std::exchange(phase_, Phase::kStopping) == Phase::kStopping) return {SignalRanks{signal}};
  return {SignalRanks{signal}, StartTimer{grace}};
}

bool Supervisor::has_its_own_cause(const RankExited& exit) const {
  if (exit.lost_a_peer) return false;
  if (exit.signal != 0 && !signals_sent_.contains(exit.signal)) return true;
  return exit.report || !exit.after_our_signal;
}

}  // namespace ddplaunch
