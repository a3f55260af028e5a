#include "launcher/leader/leader.h"

#include <algorithm>
#include <boost/algorithm/string/predicate.hpp>
#include <utility>

#include "common/error.h"
#include "common/random.h"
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

Leader::Leader(Config config, const std::optional<proto::JobState>& inherited,
               const proto::JobHistory& seen)
    : io_(config.io),
      job_(config.job),
      cluster_(job_.line.cluster),
      address_(config.self.address),
      arbiter_(config.arbiter),
      joined_(cluster_, make_join_message(job_), config.self),
      nodes_(io_, std::move(config.to_own_node)),
      supervisor_(policy_of(job_)),
      hang_detector_(io_, nodes_, job_.line.supervision.hang_timeout, job_.program.is_trainer,
                     [this](const Hang& hang, const std::string& messages) {
                       const auto rank = static_cast<std::size_t>(hang.stuck_ranks[0].rank);
                       if (!check_messages_.empty()) check_messages_.at(rank) = messages;
                       handle(hang);
                     }),
      serves_store_(can_serve_store(job_)) {
  if (config.deadline) {
    const auto left = *config.deadline - std::chrono::steady_clock::now();
    deadline_.start(ceil<std::chrono::milliseconds>(left), [this] { hang_detector_.report(); });
  }
  if (inherited) {
    has_taken_over_ = true;
    history_.uid = inherited->history.uid;
    carry_on(inherited->history);
    carry_on(seen);
    agreed_ = inherited->members;
    for (const proto::Peer& member : inherited->members) awaited_.insert(member.id);
    awaited_.erase(config.self.id);
    takeover_timer_.start(cluster_.heartbeat_timeout, [this] {
      awaited_.clear();
      start_if_ready();
    });
  }
  await_nodes();
}

// The old leader may have started an attempt on some nodes only.
void Leader::carry_on(const proto::JobHistory& history) {
  if (!has_taken_over_ || history.uid != history_.uid) return;
  history_.attempts = std::max(history_.attempts, history.attempts);
  history_.restarts = std::max(history_.restarts, history.restarts);
  supervisor_.set_restarts(history_.restarts);
}

void Leader::admit(const LinkPtr& link, const proto::Join& join,
                   const proto::Introduction& introduction) {
  const proto::Peer& peer = introduction.peer;
  // Only one launcher can listen at an address, so the one that had it before is gone.
  const auto earlier = std::ranges::find_if(joined_.members(), [&](const auto& entry) {
    const proto::Peer& other = entry.second.peer;
    return entry.first != 0 && peer.port != 0 && other.address == peer.address &&
           other.port == peer.port;
  });
  if (earlier != joined_.members().end()) on_node_lost(earlier->first, "it has joined again.");
  const auto reason = stage_ == Stage::kFinished ? "the job has ended."
                                                 : joined_.reason_to_refuse(join, has_begun());
  if (reason) {
    link->send(ending_without_ranks(kExitUsage, *reason));
    // Before the first attempt, fail the job: the others would wait for a node that cannot join.
    // After that, they keep running.
    if (!has_begun() && !joined_.is_full()) give_up(kExitUsage, *reason);
    return;
  }
  if (cluster_.introduces_nodes()) link->send(proto::Admitted{});
  const int member = joined_.add(join, peer);
  nodes_.add(member, link);
  carry_on(introduction.history);
  awaited_.erase(peer.id);
  link->run(cluster_.heartbeat_timeout,
            {.on_message =
                 [this, member, weak = std::weak_ptr(link)](const auto& message) {
                   const auto* vote = std::get_if<proto::Vote>(&message);
                   if (vote != nullptr && arbiter_ != nullptr) {
                     arbiter_->on_vote(weak.lock(), *vote);
                   }
                   receive(member, message);
                 },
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
  const NodeList::Member lost = joined_.members().at(member);
  joined_.remove(member);
  if (stage_ == Stage::kRunning && lost.assignment) {
    handle(NodeLost{
        .node = lost.assignment->node_rank,
        .first_rank = lost.assignment->first_rank,
        .ranks = lost.join.ranks,
        .how = how,
        .enough_nodes_remain = cluster_.min_nodes < cluster_.max_nodes && joined_.has_enough()});
  }
  nodes_.remove(member);
  start_if_ready();
}

bool Leader::has_node_at(const std::string& address, std::uint16_t port) const {
  return std::ranges::any_of(joined_.peers(), [&](const proto::Peer& peer) {
    return peer.address == address && peer.port == port;
  });
}

void Leader::on_agreed(const proto::JobState& state) {
  awaits_arbiter_ = false;
  agreed_ = state.members;
  start_if_ready();
}

// NOLINTBEGIN(misc-no-recursion): a restart is a new turn of the event loop.
void Leader::await_nodes() {
  stage_ = Stage::kRendezvous;
  if (cluster_.spans_nodes()) {
    join_timer_.start(cluster_.join_timeout, [this] {
      if (joined_.has_enough()) {
        is_last_call_over_ = true;
        awaited_.clear();
        start_if_ready();
        return;
      }
      give_up(
          kExitHang,
          fmt::format("after {}, only {} See the others' own output, or raise --join-timeout.",
                      format_duration(cluster_.join_timeout), joined_.describe_missing_nodes()));
    });
    announce_missing_nodes(std::chrono::seconds(2));
  }
  start_if_ready();
}

void Leader::start_if_ready() {
  if (stage_ != Stage::kRendezvous || !awaited_.empty() || awaits_arbiter_) return;
  const bool is_due =
      joined_.is_full() || (joined_.has_enough() && (has_begun() || is_last_call_over_));
  if (is_due && !has_begun()) history_.uid = random_id();
  // A loss is agreed on at once, even if too few nodes are left. The job can then outlive another.
  if (arbiter_ != nullptr && has_begun() && !have_same_ids(agreed_, joined_.peers())) {
    awaits_arbiter_ = true;
    history_.restarts = supervisor_.restarts();
    arbiter_->agree_on(joined_.peers(), history_);
  } else if (is_due) {
    start_attempt();
  } else if (joined_.has_enough() && !last_call_.is_running()) {
    last_call_.start(cluster_.last_call, [this] {
      is_last_call_over_ = joined_.has_enough();
      start_if_ready();
    });
  }
}

void Leader::announce_missing_nodes(std::chrono::milliseconds after) {
  reminder_.start(after, [this] {
    std::string text = "waiting: " + joined_.describe_missing_nodes();
    if (is_loopback(address_)) {
      const std::string& given = cluster_.endpoints.at(0).host;
      text += fmt::format(" Node 0 listens on {}{}, which no other host can reach.", address_,
                          address_ == given ? "" : " for " + given);
      if (cluster_.uses_etcd) text += " Name another address with --local-addr.";
    }
    if (awaits_arbiter_) {
      text = "waiting: the job goes on only if a majority of its nodes, or etcd, agrees.";
    }
    nodes_.send_to_all(proto::Notice{text});
    announce_missing_nodes(std::chrono::seconds(30));
  });
}

void Leader::start_attempt() {
  for (Timer* timer : {&join_timer_, &last_call_, &reminder_, &takeover_timer_}) timer->cancel();
  agreed_.clear();
  if (std::exchange(has_taken_over_, false)) nodes_.send_to_all(proto::Notice{going_on()});
  Listener store;
  try {
    store = listen_on(address_, job_.line.naming.master_port);
  } catch (const Error& error) {
    give_up(error.exit_code(), error.what());
    return;
  }
  store_ = std::move(store.socket);
  const int world_size = joined_.assign_ranks({.attempt = history_.attempts++,
                                               .store_port = store.port,
                                               .launcher_serves_store = serves_store_,
                                               .job_uid = history_.uid,
                                               .restarts = supervisor_.restarts()});
  supervisor_.set_ranks(world_size);
  check_messages_.assign(job_.line.check ? static_cast<std::size_t>(world_size) : 0, "");
  stage_ = Stage::kRunning;
  started_ = std::chrono::steady_clock::now();
  for (const auto& [number, member] : joined_.members()) {
    nodes_.send(number, member.assignment.value_or(proto::Start()));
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
    const std::string& host = joined_.members().at(member).join.host;
    give_up(failure->code,
            (cluster_.spans_nodes() ? fmt::format("on {}, ", host) : "") + failure->reason);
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
  const auto& [join, peer, assignment] = joined_.members().at(member);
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
  return serves_store_ && history_.attempts == 1 && exit.failed() &&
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
                       ? going_on()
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

std::string Leader::going_on() const {
  const std::size_t nodes = joined_.members().size();
  return fmt::format("going on with {} node{}.", nodes, nodes == 1 ? "" : "s");
}

void Leader::perform(const Finish& /*action*/) {
  proto::Ending ending = end_attempt();
  ending.exit_code = supervisor_.outcome().exit_code();
  finish(ending);
}

proto::Ending Leader::end_attempt() {
  policy_timer_.cancel();
  hang_detector_.end();
  const Outcome& outcome = supervisor_.outcome();
  const std::string host = joined_.host_of(outcome.root_cause().value_or(0));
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
  stop_timers();
  nodes_.send_to_all(ending);
}

void Leader::retire() {
  stop_timers();
  deadline_.cancel();
  nodes_.remove_all();
}

void Leader::stop_timers() {
  stage_ = Stage::kFinished;
  for (Timer* timer : {&join_timer_, &last_call_, &reminder_, &policy_timer_, &takeover_timer_}) {
    timer->cancel();
  }
  hang_detector_.end();
}

}  // namespace ddplaunch
