#pragma once

#include <map>
#include <set>

#include "launcher/cluster/command_line.h"
#include "launcher/leader/arbiter.h"
#include "launcher/process/timer.h"
#include "launcher/supervisor/membership.h"

namespace ddplaunch {

// The launchers decide among themselves. This gives Membership its clock and its connections.
class Voting : public Arbiter {
 public:
  Voting(boost::asio::io_context& io, const ClusterOptions& cluster, proto::Join join,
         const proto::Peer& self, Listeners listeners);

  void agree_on(std::vector<proto::Peer> members, const proto::JobHistory& history) override;
  bool replace_leader(bool has_trained) override;
  void close(bool ends_job, std::function<void()> done) override;
  void on_vote(const LinkPtr& link, const proto::Vote& vote) override;
  void on_joined(const LinkPtr& link, const proto::Peer& peer) override;
  void reset(const proto::Peer& self) override;

 private:
  void handle(const Membership::Event& event);
  void perform(const SendVote& action);
  void perform(const Adopt& action);
  void perform(const GiveUp& action);
  void announce(const proto::JobState& state);
  boost::asio::awaitable<void> connect(proto::Peer peer);

  boost::asio::io_context& io_;
  const ClusterOptions& cluster_;
  proto::Join join_;
  Listeners listeners_;
  Membership membership_;
  std::map<std::string, std::weak_ptr<Link>> links_;  // By the peer's id.
  std::map<std::string, proto::Vote> unsent_;  // The latest for each peer that is being dialed.
  std::vector<LinkPtr> dialed_;
  Timer tick_{io_};
  Timer hang_up_{io_};
  bool is_closed_ = false;
};

}  // namespace ddplaunch
