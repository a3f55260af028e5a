#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>

#include "launcher/leader/arbiter.h"
#include "launcher/leader/leader.h"
#include "launcher/net/admission.h"
#include "launcher/net/rendezvous.h"

namespace ddplaunch {

// This launcher's place in the job: it leads, follows a leader, or looks for one. The rest of the
// daemon sees only the leader's messages, wherever the leader is.
class ClusterNode {
 public:
  // An Ending without an exit code also comes when the leader is being replaced.
  using Receive = std::function<void(const proto::ClusterMessage&)>;

  ClusterNode(boost::asio::io_context& io, const JobSpec& job,
              std::optional<std::chrono::steady_clock::time_point> deadline, Receive receive);

  void start();
  bool is_leader() const { return leader_ != nullptr; }
  bool has_leader() const { return is_leader() || link_ != nullptr; }
  void send_to_leader(const proto::ClusterMessage& message);
  // The store's listening socket, if this node has it for the attempt that is starting.
  FileDescriptor take_store() { return is_leader() ? leader_->take_store() : FileDescriptor(); }

  // The job is stopping, so the loss of its leader ends it.
  void forbid_failover() { may_fail_over_ = false; }
  // The other nodes will see this one as lost.
  void leave();
  // Calls `done` when the other nodes have got the last message.
  void close(std::function<void()> done);

 private:
  void search(Search search);
  void listen(Listener listener);
  Arbiter::Listeners arbiter_listeners();
  void on_connection(const LinkPtr& link, const Acceptor::Caller& caller);
  void on_state(const proto::JobState& state);

  void lead(const std::optional<proto::JobState>& inherited);
  void step_down();
  boost::asio::awaitable<void> keep_inviting(const Leader* leader);

  void follow(LinkPtr link);
  void join_at(const proto::Redirect& leader);
  void on_message(const proto::ClusterMessage& message);
  void on_leader_lost(const std::string& how);
  void end_attempt(const std::string& headline);
  void fail(int code, const std::string& reason);

  boost::asio::io_context& io_;
  const JobSpec& job_;
  const ClusterOptions& cluster_;
  std::optional<std::chrono::steady_clock::time_point> deadline_;
  Receive receive_;
  proto::Join join_;
  proto::Peer self_;
  std::optional<Acceptor> acceptor_;
  std::unique_ptr<Arbiter> arbiter_;  // Null if the job ends with its leader.
  proto::JobState state_;
  proto::JobHistory history_;

  std::list<Leader> leaders_;  // Those that have stepped down stay, as queued handlers use them.
  Leader* leader_ = nullptr;
  LinkPtr link_;
  std::shared_ptr<void> search_;
  std::optional<std::string> leaders_address_;  // Unless it is the user's first endpoint.
  std::optional<std::string> loss_;             // What has left this node without a leader.
  bool may_fail_over_;
  bool has_left_ = false;
  bool is_closed_ = false;
};

}  // namespace ddplaunch
