#include "launcher/leader/leader.h"

#include <boost/algorithm/string/predicate.hpp>
#include <utility>

#include "common/error.h"
#include "common/units.h"
#include "launcher/report/summary.h"

namespace ddplaunch {
namespace {

constexpr std::chrono::minutes kLongestStartUp(2);

// On one node the store listens on loopback, so the ranks must be told to connect there.
bool can_serve_store(const JobSpec& job) {
  const std::string address = job.line.naming.master_addr.value_or(kLoopbackAddress);
  return !job.program.store_server.empty() &&
         (address == kLoopbackAddress || address == "localhost");
}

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
      membership_(cluster_, make_join_message(job)),
      nodes_(io, std::move(to_own_node)),
      supervisor_(policy_of(job)),
      hang_detector_(io, nodes_, job.line.supervision.hang_timeout, job.program.is_trainer,
                     [this](const Hang& hang, const std::string& messages) {
                       const auto rank = static_cast<std::size_t>(hang.stuck_ranks[0].rank);
                       if (!check_messages_.empty()) check_messages_.at(rank) = messages;
                       handle(hang);
                     }),
      serves_store_(can_serve_store(job)) {
  if (listener.socket) {
    acceptor_.emplace(io, std::move(listener), cluster_,
                      [this](const LinkPtr& link, const proto::Join& join) { admit(link, join); });
  }
  if (deadline) {
    deadline_.start(
        std::chrono::ceil<std::chrono::milliseconds>(*deadline - std::chrono::steady_clock::now()),
        [this] { hang_detector_.report(); });
  }
  await_nodes();
}

void Leader::admit(const LinkPtr& link, const proto::Join& join) {
  const auto reason =
      stage_ == Stage::kFinished ? "the job has ended." : membership_.reason_to_refuse(join);
  if (reason) {
    link->send(ending_without_ranks(kExitUsage, *reason));
    // Before the first attempt, fail the job: the others would wait for a node that cannot join.
    // After that, they keep running.
    if (attempts_ == 0 && !membership_.is_full()) give_up(kExitUsage, *reason);
    return;
  }
  const int member = membership_.add(join);
  nodes_.add(member, link);
  link->run(cluster_.heartbeat_timeout,
            {.on_message = [this, member](const auto& message) { receive(member, message); },
             .on_lost = [this, member](const std::string& how) { on_node_lost(member, how); }});
  if (stage_ == Stage::kRendezvous) {
    start_if_ready();
    return;
  }
  nodes_.send_to_all(proto::Notice{fmt::format(
      "{} has arrived, and is taken in {}.", join.host,
      job_.program.is_trainer ? "once the trainer has saved a checkpoint" : "by a restart")});
  handle(NodeArrived{.ranks_are_trainers = job_.program.is_trainer});
}

void Leader::on_node_lost(int member, const std::string& how) {
  const Membership::Member lost = membership_.members().at(member);
  membership_.remove(member);
  if (stage_ == Stage::kRunning && lost.assignment) {
    handle(NodeLost{.node = lost.assignment->node_rank,
                    .first_rank = lost.assignment->first_rank,
                    .ranks = lost.join.ranks,
                    .how = how,
                    .enough_nodes_remain =
                        cluster_.min_nodes < cluster_.max_nodes && membership_.has_enough()});
  }
  nodes_.remove(member);
}

// NOLINTBEGIN(misc-no-recursion): a restart is a new turn of the event loop.
void Leader::await_nodes() {
  stage_ = Stage::kRendezvous;
  if (acceptor_) {
    join_timer_.start(cluster_.join_timeout, [this] {
      if (membership_.has_enough()) {
        start_attempt();
        return;
      }
      give_up(kExitHang,
              fmt::format("after {}, only {} See the others' own output, or raise --join-timeout.",
                          format_duration(cluster_.join_timeout),
                          membership_.describe_missing_nodes()));
    });
    announce_missing_nodes(std::chrono::seconds(2));
  }
  start_if_ready();
}

void Leader::start_if_ready() {
  if (membership_.is_full() || (membership_.has_enough() && attempts_ > 0)) {
    start_attempt();
  } else if (membership_.has_enough() && !last_call_.is_running()) {
    last_call_.start(cluster_.last_call, [this] {
      if (membership_.has_enough()) start_attempt();
    });
  }
}

void Leader::announce_missing_nodes(std::chrono::milliseconds after) {
  reminder_.start(after, [this] {
    std::string text = "waiting: " + membership_.describe_missing_nodes();
    if (is_loopback(address_)) {
      text += fmt::format(" Node 0 listens on {}{}, which no other host can reach.", address_,
                          address_ == cluster_.address ? "" : " for " + cluster_.address);
    }
    nodes_.send_to_all(proto::Notice{text});
    announce_missing_nodes(std::chrono::seconds(30));
  });
}

void Leader::start_attempt() {
  for (Timer* timer : {&join_timer_, &last_call_, &reminder_}) timer->cancel();
  Listener store;
  try {
    store = listen_on(address_, job_.line.naming.master_port);
  } catch (const Error& error) {
    give_up(error.exit_code(), error.what());
    return;
  }
  store_ = std::move(store.socket);
  const int world_size = membership_.assign_ranks(attempts_++, store.port);
  supervisor_.set_ranks(world_size);
  check_messages_.assign(job_.line.check ? static_cast<std::size_t>(world_size) : 0, "");
  stage_ = Stage::kRunning;
  started_ = std::chrono::steady_clock::now();
  for (const auto& [number, member] : membership_.members()) {
    proto::Start start = member.assignment.value_or(proto::Start());
    start.launcher_serves_store = serves_store_;
    nodes_.send(number, start);
  }
  hang_detector_.begin();
}

void Leader::receive(int member, const proto::ClusterMessage& message) {
  if (const auto* reply = std::get_if<proto::StatusReply>(&message)) {
    nodes_.on_reply(member, *reply);
  }
  if (const auto* exit = std::get_if<RankExited>(&message)) on_exit(member, *exit);
  if (const auto* query = std::get_if<proto::Query>(&message)) {
    nodes_.request_status({.wants_stacks = query->wants_stacks},
                          [this, member, id = query->id](const auto& details) {
                            nodes_.send(member, proto::StatusReply{id, details});
                          });
  }
  if (const auto* failure = std::get_if<proto::CannotStart>(&message)) {
    const std::string& host = membership_.members().at(member).join.host;
    give_up(failure->code, (acceptor_ ? fmt::format("on {}, ", host) : "") + failure->reason);
  }
  const auto* stop = std::get_if<StopRequested>(&message);
  if (stop != nullptr && stage_ == Stage::kRendezvous) {
    give_up(kExitSignalBase + stop->signal,
            fmt::format("stopped by {}.", signal_name(stop->signal)));
  } else if (stop != nullptr) {
    handle(*stop);
  }
}

void Leader::on_exit(int member, const RankExited& exit) {
  const auto& [join, assignment] = membership_.members().at(member);
  if (!assignment || exit.rank < assignment->first_rank) return;
  if (exit.rank >= assignment->first_rank + join.ranks) return;
  if (!check_messages_.empty()) check_messages_.at(static_cast<std::size_t>(exit.rank)) = exit.said;
  if (exit.report && exit.lost_a_peer && !supervisor_.outcome().blamed) {
    hang_detector_.find_behind(exit.progress, [this, reporter = exit.rank](int culprit) {
      handle(FoundBehind{reporter, culprit});
    });
  }
  if (needs_the_stores_port(exit)) {
    serves_store_ = false;
    has_given_up_store_ = true;
    handle(NodeArrived{});  // As for a new node, the ranks start again and no restart is counted.
  }
  handle(exit);
}

// A script may listen on MASTER_PORT with a server of its own, and fails at its start if we do.
bool Leader::needs_the_stores_port(const RankExited& exit) const {
  return serves_store_ && attempts_ == 1 && exit.failed() &&
         std::chrono::steady_clock::now() < started_ + kLongestStartUp &&
         boost::icontains(exit.stderr_tail, "address already in use");
}

void Leader::handle(const Event& event) {
  if (stage_ != Stage::kRunning) return;
  for (const Action& action : supervisor_.handle(event)) {
    std::visit([this](const auto& specific) { perform(specific); }, action);
  }
}

void Leader::perform(const SignalRanks& action) {
  const bool may_save = supervisor_.outcome().stop_signal.has_value();
  nodes_.send_to_all(proto::Signal{
      action.signal, may_save ? proto::StopOrder::kSaveAndStop : proto::StopOrder::kAbandon});
}

void Leader::perform(const AskToRegroup& /*action*/) {
  nodes_.send_to_all(proto::Signal{.order = proto::StopOrder::kSaveAndRegroup});
}

void Leader::perform(const StartTimer& action) {
  policy_timer_.start(action.duration, [this] { handle(TimerExpired{}); });
}

void Leader::perform(const Restart& action) {
  proto::Ending ending = end_attempt();
  if (!ending.culprit) ending.summary.reset();
  ending.restart = action.is_membership_change
                       ? fmt::format("going on with {} node{}.", membership_.members().size(),
                                     membership_.members().size() == 1 ? "" : "s")
                       : fmt::format("restarting: {} of at most {}.", supervisor_.restarts(),
                                     job_.line.supervision.max_restarts);
  if (std::exchange(has_given_up_store_, false)) {
    ending.restart =
        "starting again without a store on MASTER_PORT, as the script seems to need that port. Set "
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 to start in this way at once.";
  }
  nodes_.send_to_all(ending);
  await_nodes();
}
// NOLINTEND(misc-no-recursion)

void Leader::perform(const Finish& /*action*/) {
  proto::Ending ending = end_attempt();
  ending.exit_code = supervisor_.outcome().exit_code();
  finish(ending);
}

proto::Ending Leader::end_attempt() {
  policy_timer_.cancel();
  hang_detector_.end();
  const Outcome& outcome = supervisor_.outcome();
  const std::string host = membership_.host_of(outcome.root_cause().value_or(0));
  return {.culprit = outcome.root_cause(),
          .is_hang = outcome.hang.has_value(),
          .headline = headline(outcome, host),
          .summary = summarize(outcome, host),
          .said = check_messages_};
}

void Leader::give_up(int code, const std::string& reason) {
  if (stage_ != Stage::kFinished) finish(ending_without_ranks(code, reason));
}

void Leader::finish(const proto::Ending& ending) {
  stage_ = Stage::kFinished;
  for (Timer* timer : {&join_timer_, &last_call_, &reminder_, &policy_timer_}) timer->cancel();
  hang_detector_.end();
  nodes_.send_to_all(ending);
}

}  // namespace ddplaunch
