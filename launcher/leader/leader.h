#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/network.h"
#include "launcher/cluster/job_spec.h"
#include "launcher/leader/hang_detector.h"
#include "launcher/leader/nodes.h"
#include "launcher/net/admission.h"
#include "launcher/supervisor/membership.h"
#include "launcher/supervisor/supervisor.h"

namespace ddplaunch {

// The job's coordinator, which runs on node 0 (or the only node). It admits the nodes, and sends
// the Supervisor's decisions to all of them. It starts no process itself.
class Leader {
 public:
  // `listener` has no socket in a job of one node. Ranks that run past `deadline` count as a hang.
  Leader(boost::asio::io_context& io, const JobSpec& job, Listener listener,
         Nodes::Send to_own_node, std::optional<std::chrono::steady_clock::time_point> deadline);

  void receive_from_own_node(const proto::ClusterMessage& message) { receive(0, message); }
  // The store's listening socket, for the attempt that is starting.
  FileDescriptor take_store() { return std::move(store_); }
  void when_disconnected(std::function<void()> done) { nodes_.when_disconnected(std::move(done)); }

 private:
  enum class Stage : std::uint8_t { kRendezvous, kRunning, kFinished };

  void admit(const LinkPtr& link, const proto::Join& join);
  void on_node_lost(int member, const std::string& how);
  void await_nodes();
  void start_if_ready();
  void announce_missing_nodes(std::chrono::milliseconds after);
  void start_attempt();

  void receive(int member, const proto::ClusterMessage& message);
  void on_exit(int member, const RankExited& exit);
  bool needs_the_stores_port(const RankExited& exit) const;
  void handle(const Event& event);
  void perform(const SignalRanks& action);
  void perform(const AskToRegroup& action);
  void perform(const StartTimer& action);
  void perform(const Restart& action);
  void perform(const Finish& action);
  proto::Ending end_attempt();
  void give_up(int code, const std::string& reason);
  void finish(const proto::Ending& ending);

  boost::asio::io_context& io_;
  const JobSpec& job_;
  const ClusterOptions& cluster_;
  std::string address_;
  Membership membership_;
  Nodes nodes_;
  Supervisor supervisor_;
  HangDetector hang_detector_;
  bool serves_store_;
  bool has_given_up_store_ = false;
  std::chrono::steady_clock::time_point started_;
  std::optional<Acceptor> acceptor_;
  Stage stage_ = Stage::kRendezvous;
  int attempts_ = 0;
  FileDescriptor store_;
  std::vector<std::string> check_messages_;  // By rank. Only for `ddplaunch check`.
  Timer policy_timer_{io_};
  Timer deadline_{io_};
  Timer join_timer_{io_};
  Timer last_call_{io_};
  Timer reminder_{io_};
};

}  // namespace ddplaunch
