#include "launcher/leader/leader.h"

#include <utility>

#include "common/error.h"
#include "common/units.h"
#include "launcher/report/summary.h"

namespace ddplaunch {
namespace {

Policy policy_of(const JobSpec& job) {
  const Supervision& asked = job.line.supervision;
  Policy policy{.max_restarts = asked.max_restarts};
  if (asked.shutdown_timeout) policy.stop_grace = policy.failure_grace = *asked.shutdown_timeout;
  return policy;
}

}  // namespace

Leader::Leader(boost::asio::io_context& io, const JobSpec& job, Listener listener,
               Nodes::Send to_own_node,
               std::optional<std::chrono::steady_clock::time_point> deadline)
    : io_(io),
      job_(job),
      cluster_(job.line.cluster),
      address_(listener.socket ? listener.address : kLoopbackAddress),
      roster_(cluster_, introduce(job)),
      nodes_(io, std::move(to_own_node)),
      supervisor_(policy_of(job)),
      hangs_(io, nodes_, job.line.supervision.hang_timeout, job.program.is_trainer,
             [this](const Hang& hang, const std::string& said) {
               if (!said_.empty()) said_.at(static_cast<std::size_t>(hang.laggards[0].rank)) = said;
               handle(hang);
             }) {
  if (listener.socket) {
    gate_.emplace(io, std::move(listener), cluster_,
                  [this](const LinkPtr& link, const proto::Join& join) { admit(link, join); });
  }
  if (deadline) {
    deadline_.start(
        std::chrono::ceil<std::chrono::milliseconds>(*deadline - std::chrono::steady_clock::now()),
        [this] { hangs_.report(); });
  }
  gather();
}

void Leader::admit(const LinkPtr& link, const proto::Join& join) {
  const auto obstacle = stage_ == Stage::kFinished ? "the job has ended." : roster_.obstacle(join);
  if (obstacle) {
    link->send(ending_without_ranks(kExitUsage, *obstacle));
    // At the start, the rest would wait for a node that will never come. Later, their work goes on.
    if (attempts_ == 0 && !roster_.is_full()) give_up(kExitUsage, *obstacle);
    return;
  }
  const int member = roster_.add(join);
  nodes_.add(member, link);
  link->run(cluster_.heartbeat_timeout,
            {.on_message = [this, member](const auto& message) { hear(member, message); },
             .on_lost = [this, member](const std::string& how) { lose(member, how); }});
  if (stage_ == Stage::kGathering) {
    consider_starting();
    return;
  }
  nodes_.send_to_all(proto::Notice{fmt::format(
      "{} has arrived, and is taken in {}.", join.host,
      job_.program.is_trainer ? "once the trainer has saved a checkpoint" : "by a restart")});
  handle(NodeArrived{.ranks_are_trainers = job_.program.is_trainer});
}

void Leader::lose(int member, const std::string& how) {
  const Roster::Member lost = roster_.members().at(member);
  roster_.remove(member);
  if (stage_ == Stage::kRunning && lost.seat) {
    handle(
        NodeLost{.node = lost.seat->node_rank,
                 .first_rank = lost.seat->first_rank,
                 .ranks = lost.facts.ranks,
                 .how = how,
                 .can_be_spared = cluster_.min_nodes < cluster_.max_nodes && roster_.has_enough()});
  }
  nodes_.remove(member);
}

// NOLINTBEGIN(misc-no-recursion): a restart is a new turn of the event loop.
void Leader::gather() {
  stage_ = Stage::kGathering;
  if (gate_) {
    join_limit_.start(cluster_.join_timeout, [this] {
      if (roster_.has_enough()) {
        start_attempt();
        return;
      }
      give_up(kExitHang,
              fmt::format("after {}, only {} See the others' own output, or raise --join-timeout.",
                          format_duration(cluster_.join_timeout), roster_.who_is_missing()));
    });
    tell_who_is_missing(std::chrono::seconds(2));
  }
  consider_starting();
}

void Leader::consider_starting() {
  if (roster_.is_full() || (roster_.has_enough() && attempts_ > 0)) {
    start_attempt();
  } else if (roster_.has_enough() && !last_call_.is_running()) {
    last_call_.start(cluster_.last_call, [this] {
      if (roster_.has_enough()) start_attempt();
    });
  }
}

void Leader::tell_who_is_missing(std::chrono::milliseconds after) {
  reminder_.start(after, [this] {
    std::string text = "waiting: " + roster_.who_is_missing();
    if (is_loopback(address_)) {
      text += fmt::format(" Node 0 listens on {}{}, which no other host can reach.", address_,
                          address_ == cluster_.address ? "" : " for " + cluster_.address);
    }
    nodes_.send_to_all(proto::Notice{text});
    tell_who_is_missing(std::chrono::seconds(30));
  });
}

void Leader::start_attempt() {
  for (Timer* timer : {&join_limit_, &last_call_, &reminder_}) timer->cancel();
  Listener store;
  try {
    store = listen_on(address_, job_.line.naming.master_port);
  } catch (const Error& error) {
    give_up(error.exit_code(), error.what());
    return;
  }
  store_ = std::move(store.socket);
  const int world_size = roster_.seat_all(attempts_++, store.port);
  supervisor_.set_ranks(world_size);
  said_.assign(job_.line.check ? static_cast<std::size_t>(world_size) : 0, "");
  stage_ = Stage::kRunning;
  for (const auto& [number, member] : roster_.members()) {
    nodes_.send(number, member.seat.value_or(proto::Start()));
  }
  hangs_.begin();
}

void Leader::hear(int member, const proto::ClusterMessage& message) {
  if (const auto* sighting = std::get_if<proto::Sighting>(&message)) nodes_.take(member, *sighting);
  if (const auto* exit = std::get_if<RankExited>(&message)) on_exit(member, *exit);
  if (const auto* query = std::get_if<proto::Query>(&message)) {
    nodes_.survey({.wants_stacks = query->wants_stacks},
                  [this, member, id = query->id](const auto& seen) {
                    nodes_.send(member, proto::Sighting{id, seen});
                  });
  }
  if (const auto* failure = std::get_if<proto::CannotStart>(&message)) {
    const std::string& host = roster_.members().at(member).facts.host;
    give_up(failure->code, (gate_ ? fmt::format("on {}, ", host) : "") + failure->reason);
  }
  const auto* stop = std::get_if<StopRequested>(&message);
  if (stop != nullptr && stage_ == Stage::kGathering) {
    give_up(kExitSignalBase + stop->signal,
            fmt::format("stopped by {}.", signal_name(stop->signal)));
  } else if (stop != nullptr) {
    handle(*stop);
  }
}

void Leader::on_exit(int member, const RankExited& exit) {
  const auto& [facts, seat] = roster_.members().at(member);
  if (!seat || exit.rank < seat->first_rank || exit.rank >= seat->first_rank + facts.ranks) return;
  if (!said_.empty()) said_.at(static_cast<std::size_t>(exit.rank)) = exit.said;
  if (exit.report && exit.lost_a_peer && !supervisor_.outcome().blamed) {
    hangs_.find_behind(exit.progress.calls_reached(), [this, witness = exit.rank](int culprit) {
      handle(FoundBehind{witness, culprit});
    });
  }
  handle(exit);
}

void Leader::handle(const Event& event) {
  if (stage_ != Stage::kRunning) return;
  for (const Action& action : supervisor_.handle(event)) {
    std::visit([this](const auto& specific) { perform(specific); }, action);
  }
}

void Leader::perform(const SignalRanks& action) {
  const bool may_save = supervisor_.outcome().stop_signal.has_value();
  nodes_.send_to_all(
      proto::Signal{action.signal, may_save ? proto::Order::kSaveAndStop : proto::Order::kAbandon});
}

void Leader::perform(const AskToRegroup& /*action*/) {
  nodes_.send_to_all(proto::Signal{.order = proto::Order::kSaveAndRegroup});
}

void Leader::perform(const StartTimer& action) {
  policy_timer_.start(action.duration, [this] { handle(TimerExpired{}); });
}

void Leader::perform(const Restart& action) {
  proto::Ending ending = end_attempt();
  if (!ending.culprit) ending.summary.reset();
  ending.restart = action.is_for_other_nodes
                       ? fmt::format("going on with {} node{}.", roster_.members().size(),
                                     roster_.members().size() == 1 ? "" : "s")
                       : fmt::format("restarting: {} of at most {}.", supervisor_.restarts(),
                                     job_.line.supervision.max_restarts);
  nodes_.send_to_all(ending);
  gather();
}
// NOLINTEND(misc-no-recursion)

void Leader::perform(const Finish& /*action*/) {
  proto::Ending ending = end_attempt();
  ending.exit_code = supervisor_.outcome().exit_code();
  finish(ending);
}

proto::Ending Leader::end_attempt() {
  policy_timer_.cancel();
  hangs_.end();
  const Outcome& outcome = supervisor_.outcome();
  const std::string host = roster_.host_of(outcome.root_cause().value_or(0));
  return {.culprit = outcome.root_cause(),
          .is_hang = outcome.hang.has_value(),
          .headline = headline(outcome, host),
          .summary = summarize(outcome, host),
          .said = said_};
}

void Leader::give_up(int code, const std::string& reason) {
  if (stage_ != Stage::kFinished) finish(ending_without_ranks(code, reason));
}

void Leader::finish(const proto::Ending& ending) {
  stage_ = Stage::kFinished;
  for (Timer* timer : {&join_limit_, &last_call_, &reminder_, &policy_timer_}) timer->cancel();
  hangs_.end();
  nodes_.send_to_all(ending);
}

}  // namespace ddplaunch
