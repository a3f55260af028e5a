#include "launcher/daemon/cluster_node.h"

#include <algorithm>
#include <boost/asio/post.hpp>
#include <utility>

#include "common/random.h"
#include "launcher/leader/etcd_lease.h"
#include "launcher/leader/voting.h"
#include "launcher/net/dial.h"
#include "launcher/net/tasks.h"
#include "launcher/report/summary.h"

namespace ddplaunch {
namespace {

// Well within the 5 seconds that a new node 0 waits before it starts a job of its own.
constexpr std::chrono::seconds kInvitationInterval(1);

Endpoint endpoint_of(const proto::Peer& peer) { return {peer.address, {peer.port}}; }

}  // namespace

ClusterNode::ClusterNode(boost::asio::io_context& io, const JobSpec& job,
                         std::optional<std::chrono::steady_clock::time_point> deadline,
                         Receive receive)
    : io_(io),
      job_(job),
      cluster_(job.line.cluster),
      deadline_(deadline),
      receive_(std::move(receive)),
      join_(make_join_message(job)),
      self_{.id = random_id(), .host = join_.host, .address = kLoopbackAddress},
      may_fail_over_(cluster_.may_fail_over) {}

void ClusterNode::start() {
  if (!cluster_.spans_nodes()) {
    lead({});
    return;
  }
  if (!cluster_.uses_etcd) {
    search({cluster_.endpoints, cluster_.join_timeout, true});
    return;
  }
  const auto on_listening = [this](Listener listener) {
    listen(std::move(listener));
    return self_;
  };
  arbiter_ = std::make_unique<EtcdLease>(io_, cluster_, join_, on_listening, arbiter_listeners());
}

// NOLINTBEGIN(misc-no-recursion): each callback is a new turn of the event loop.
void ClusterNode::search(Search search) {
  const bool is_first = search.is_first;
  RendezvousListeners listeners{
      .on_leading =
          [this](Listener listener) {
            listen(std::move(listener));
            lead({});
          },
      .on_joined =
          [this](LinkPtr link, std::optional<std::string> address) {
            leaders_address_ = std::move(address);
            follow(std::move(link));
          },
      .on_failure =
          [this, is_first](const Error& error) {
            const bool may_try_again = !is_first && error.exit_code() != kExitUsage;
            if (may_try_again && arbiter_->replace_leader(history_.attempts > 0)) return;
            fail(loss_ ? kExitLauncherFailed : error.exit_code(), error.what());
          },
      .on_waiting = [this](const std::string& text) { receive_(proto::Notice{text}); }};
  if (cluster_.introduces_nodes()) {
    if (!acceptor_) listeners.on_listening = [this](Listener own) { listen(std::move(own)); };
    listeners.introduce = [this] { return proto::Introduction{self_, history_}; };
  }
  search_ = start_rendezvous(io_, cluster_, join_, std::move(search), std::move(listeners));
}

void ClusterNode::listen(Listener listener) {
  self_.address = listener.address;
  self_.port = listener.port;
  acceptor_.emplace(io_, std::move(listener), cluster_, join_,
                    std::bind_front(&ClusterNode::on_connection, this));
  if (cluster_.may_fail_over && !cluster_.uses_etcd) {
    arbiter_ = std::make_unique<Voting>(io_, cluster_, join_, self_, arbiter_listeners());
  }
}

Arbiter::Listeners ClusterNode::arbiter_listeners() {
  return {.on_state = [this](const proto::JobState& state) { on_state(state); },
          .on_deposed =
              [this](const std::string& why) {
                step_down();
                end_attempt("this node no longer leads the job: " + why);
              },
          .on_failure =
              [this](const std::string& why) {
                if (is_leader()) {
                  leader_->give_up(kExitLauncherFailed, why);
                  return;
                }
                fail(loss_ ? kExitLauncherFailed : kExitHang, why);
              },
          .on_waiting = [this](const std::string& text) { receive_(proto::Notice{text}); }};
}

void ClusterNode::on_connection(const LinkPtr& link, const Acceptor::Caller& caller) {
  if (const auto* invitation = std::get_if<proto::Redirect>(&caller.purpose)) {
    if (!is_leader() || leader_->has_begun() || is_closed_) return;
    step_down();  // The nodes that have joined this one then look for the leader again.
    join_at(*invitation);
    return;
  }
  const auto* introduction = std::get_if<proto::Introduction>(&caller.purpose);
  if (introduction == nullptr) {
    link->run(cluster_.heartbeat_timeout,
              {.on_message =
                   [this, weak = std::weak_ptr(link)](const auto& message) {
                     const auto* vote = std::get_if<proto::Vote>(&message);
                     if (vote != nullptr && arbiter_) arbiter_->on_vote(weak.lock(), *vote);
                   },
               .on_lost = [](const std::string& /*how*/) {}});
  } else if (is_leader()) {
    if (arbiter_) arbiter_->on_joined(link, introduction->peer);
    leader_->admit(link, caller.join, *introduction);
  } else {
    link->send(link_ ? proto::Redirect{link_->peer_address(), link_->peer_port()}
                     : proto::Redirect());
  }
}

void ClusterNode::on_state(const proto::JobState& state) {
  if (is_closed_) return;
  const proto::Peer& leader = state.members.at(0);
  const bool has_same_leader = state_.members.empty() || state_.members[0].id == leader.id;
  const bool is_member = std::ranges::count(state.members, self_.id, &proto::Peer::id) > 0;
  state_ = state;
  if (leader.id == self_.id && is_leader()) {
    leader_->on_agreed(state);
    return;
  }
  if (link_ && has_same_leader && is_member) return;

  if (has_leader()) {
    step_down();
    end_attempt(fmt::format("{} now leads the job.", leader.host));
  }
  if (leader.id == self_.id) {
    leaders_address_ = self_.address;
    const bool is_founder = cluster_.uses_etcd && state.history.uid.empty();
    lead(is_founder ? std::nullopt : std::optional(state));
    return;
  }
  if (is_member || cluster_.uses_etcd) {
    search({.endpoints = {endpoint_of(leader)},
            .timeout = cluster_.heartbeat_timeout,
            .ends_if_nothing_listens = true});
    return;
  }
  receive_(proto::Notice{"the job has gone on without this node, which now joins it again."});
  // With a new id, no vote of its past can be taken for one in a later term.
  self_.id = random_id();
  arbiter_->reset(self_);
  Search again{.endpoints = {}, .timeout = cluster_.failover_timeout()};
  std::ranges::transform(std::exchange(state_, {}).members, std::back_inserter(again.endpoints),
                         endpoint_of);
  search(std::move(again));
}

void ClusterNode::lead(const std::optional<proto::JobState>& inherited) {
  if (is_closed_) return;
  search_.reset();
  loss_.reset();
  const auto number = leaders_.size() + 1;
  Leader::Config config{
      .io = io_,
      .job = job_,
      .self = self_,
      // Messages to and from our own leader go through the event loop, so neither is re-entered.
      .to_own_node =
          [this, number](const proto::ClusterMessage& message) {
            post(io_, [this, number, message] {
              if (is_leader() && leaders_.size() == number) on_message(message);
            });
          },
      .arbiter = arbiter_.get(),
      .deadline = deadline_};
  leader_ = &leaders_.emplace_back(std::move(config), inherited, history_);
  if (!inherited) return;
  receive_(proto::Notice{"this node now leads the job."});
  if (!cluster_.uses_etcd) start_task(io_, keep_inviting(leader_));
}

// Also ends the connection to a leader, and a search for one.
void ClusterNode::step_down() {
  if (is_leader()) std::exchange(leader_, nullptr)->retire();
  if (link_) std::exchange(link_, nullptr)->close();
  search_.reset();
}

// A new launcher at the first endpoint may know no other address. It would found a second job.
boost::asio::awaitable<void> ClusterNode::keep_inviting(const Leader* leader) {
  const Endpoint& first = cluster_.endpoints.at(0);
  while (leader_ == leader && !is_closed_) {
    co_await pause_for(kInvitationInterval);
    if (leader->is_full()) continue;
    const std::vector<std::string> addresses = co_await resolve_in_background(first.host);
    for (const std::string& address : addresses) {
      for (const std::uint16_t port : first.ports) {
        if (leader->has_node_at(address, port)) continue;
        const Dialed dialed = co_await dial(&cluster_, join_, address, port);
        if (dialed.link && leader_ == leader) {
          dialed.link->send(proto::Redirect{self_.address, self_.port});
        }
      }
    }
  }
}

void ClusterNode::join_at(const proto::Redirect& leader) {
  receive_(proto::Notice{fmt::format("the job is running already, with its leader at {}.",
                                     format_endpoint(leader.address, leader.port))});
  search({{{leader.address, {leader.port}}}, cluster_.failover_timeout()});
}

void ClusterNode::follow(LinkPtr link) {
  if (is_closed_) return;
  loss_.reset();
  link_ = std::move(link);
  link_->run(cluster_.heartbeat_timeout,
             {.on_message = [this](const auto& message) { on_message(message); },
              .on_lost = [this](const std::string& how) { on_leader_lost(how); }});
}

void ClusterNode::on_message(const proto::ClusterMessage& message) {
  if (const auto* vote = std::get_if<proto::Vote>(&message)) {
    if (arbiter_) arbiter_->on_vote(link_, *vote);
  } else if (const auto* start = std::get_if<proto::Start>(&message)) {
    history_ = {start->job_uid, start->attempt + 1, start->restarts};
    proto::Start own = *start;
    own.master_addr = leaders_address_;
    receive_(own);
  } else {
    receive_(message);
  }
}

void ClusterNode::on_leader_lost(const std::string& how) {
  link_.reset();
  const std::string headline = fmt::format(
      "node 0 at {} was lost: {}", leaders_address_.value_or(cluster_.endpoints.at(0).host), how);
  if (!may_fail_over_) {
    receive_(proto::Ending{.exit_code = kExitLauncherFailed,
                           .headline = headline,
                           .summary = "root cause: " + headline});
    return;
  }
  end_attempt(headline);
  if (arbiter_->replace_leader(history_.attempts > 0)) return;
  search({cluster_.endpoints, cluster_.failover_timeout()});  // It has no vote yet.
}
// NOLINTEND(misc-no-recursion)

// The ranks are killed at once, since the other nodes may be going on without them.
void ClusterNode::end_attempt(const std::string& headline) {
  loss_ = headline;
  receive_(proto::Ending{.headline = headline,
                         .summary = "root cause: " + headline,
                         .restart = "looking for the job's next leader."});
}

void ClusterNode::fail(int code, const std::string& reason) {
  proto::Ending ending = ending_without_ranks(code, reason);
  if (loss_) ending.headline = *loss_ + " " + reason;
  receive_(ending);
}

void ClusterNode::send_to_leader(const proto::ClusterMessage& message) {
  if (link_) link_->send(message);
  if (!is_leader() || has_left_) return;
  post(io_, [leader = leader_, message] { leader->receive_from_own_node(message); });
}

void ClusterNode::leave() { has_left_ = true; }

void ClusterNode::close(std::function<void()> done) {
  is_closed_ = true;
  search_.reset();
  if (link_) link_->close();
  const bool ends_job = is_leader() && !has_left_;
  const auto release = [this, ends_job, done = std::move(done)] {
    arbiter_ ? arbiter_->close(ends_job, done) : done();
  };
  ends_job ? leader_->when_disconnected(release) : release();
}

}  // namespace ddplaunch
