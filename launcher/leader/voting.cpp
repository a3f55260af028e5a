#include "launcher/leader/voting.h"

#include <boost/asio/post.hpp>
#include <utility>

#include "common/units.h"
#include "launcher/net/dial.h"
#include "launcher/net/tasks.h"

namespace ddplaunch {
namespace {

constexpr std::chrono::milliseconds kElectionTick(100);
// Time for the last messages of an election to arrive.
constexpr std::chrono::seconds kHangUpDelay(5);

// Nodes notice the same silence up to two heartbeats apart, which is under a fifth of the timeout.
Membership::Timing timing_of(const ClusterOptions& cluster) {
  const auto ticks = [](std::chrono::milliseconds time) {
    return static_cast<int>(time / kElectionTick) + 1;
  };
  return {.grace = ticks(std::min(cluster.heartbeat_timeout / 5, cluster.failover_timeout() / 2)),
          .patience = ticks(cluster.failover_timeout())};
}

}  // namespace

Voting::Voting(boost::asio::io_context& io, const ClusterOptions& cluster, proto::Join join,
               const proto::Peer& self, Listeners listeners)
    : io_(io),
      cluster_(cluster),
      join_(std::move(join)),
      listeners_(std::move(listeners)),
      membership_(self, timing_of(cluster)) {}

void Voting::agree_on(std::vector<proto::Peer> members, const proto::JobHistory& history) {
  if (have_same_ids(members, membership_.state().members)) {
    announce(membership_.state());
    return;
  }
  handle(ChangeMembers{std::move(members), history});
}

bool Voting::replace_leader(bool /*has_trained*/) {
  if (!membership_.is_member()) return false;
  handle(LeaderLost{});
  return true;
}

void Voting::close(bool /*ends_job*/, std::function<void()> done) {
  is_closed_ = true;
  done();
}

void Voting::on_vote(const LinkPtr& link, const proto::Vote& vote) {
  links_[vote.from.id] = link;
  handle(vote);
}

void Voting::on_joined(const LinkPtr& link, const proto::Peer& peer) { links_[peer.id] = link; }

void Voting::reset(const proto::Peer& self) { membership_ = Membership(self, timing_of(cluster_)); }

// NOLINTBEGIN(misc-no-recursion): a tick or a task is a new turn of the event loop.
void Voting::handle(const Membership::Event& event) {
  if (is_closed_) return;
  for (const Membership::Action& action : membership_.handle(event)) {
    std::visit([this](const auto& specific) { perform(specific); }, action);
  }
  if (membership_.needs_ticks() && !tick_.is_running()) {
    tick_.start(kElectionTick, [this] { handle(Tick{}); });
  }
}

void Voting::perform(const SendVote& action) {
  if (const LinkPtr link = links_[action.to.id].lock(); link && link->is_open()) {
    link->send(action.vote);
  } else if (unsent_.insert_or_assign(action.to.id, action.vote).second) {
    start_task(io_, connect(action.to));
  }
}

boost::asio::awaitable<void> Voting::connect(proto::Peer peer) {
  const Dialed dialed = co_await dial(&cluster_, join_, peer.address, peer.port);
  const auto vote = unsent_.extract(peer.id);
  if (!dialed.link) {
    handle(Unreachable{peer.id});
    co_return;
  }
  // The first message must be as small as those of the handshake, and a vote may list every node.
  dialed.link->send(proto::Heartbeat{});
  dialed.link->send(vote.mapped());
  links_[peer.id] = dialed_.emplace_back(dialed.link);
  dialed.link->run(cluster_.heartbeat_timeout,
                   {.on_message =
                        [this, link = std::weak_ptr(dialed.link)](const auto& message) {
                          const auto* answer = std::get_if<proto::Vote>(&message);
                          if (answer != nullptr) on_vote(link.lock(), *answer);
                        },
                    .on_lost = [](const std::string& /*how*/) {}});
}
// NOLINTEND(misc-no-recursion)

void Voting::perform(const Adopt& action) {
  announce(action.state);
  hang_up_.start(kHangUpDelay, [this] {
    for (const LinkPtr& link : std::exchange(dialed_, {})) link->close();
    std::erase_if(links_, [](const auto& entry) { return entry.second.expired(); });
  });
}

void Voting::announce(const proto::JobState& state) {
  post(io_, [this, state] { listeners_.on_state(state); });
}

void Voting::perform(const GiveUp& action) {
  const std::string why =
      action.members == 2
          ? "Of two nodes, only the leader can go on alone. With a third node, or with "
            "--rdzv-backend etcd, the job outlives its leader."
          : fmt::format(
                "For {}, this node has not reached a majority of the job's {} nodes. It stops, as "
                "the others may be going on without it. Check the network, and start it again.",
                format_duration(cluster_.failover_timeout()), action.members);
  post(io_, [this, why] { listeners_.on_failure(why); });
}

}  // namespace ddplaunch
