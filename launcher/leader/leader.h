#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/network.h"
#include "launcher/cluster/job_spec.h"
#include "launcher/leader/arbiter.h"
#include "launcher/leader/hang_detector.h"
#include "launcher/leader/nodes.h"
#include "launcher/supervisor/node_list.h"
#include "launcher/supervisor/supervisor.h"

namespace ddplaunch {

// The job's coordinator, which runs on node 0 (or the only node). It admits the nodes, and sends
// the Supervisor's decisions to all of them. It starts no process itself.
class Leader {
 public:
  struct Config {
    boost::asio::io_context& io;
    const JobSpec& job;
    proto::Peer self;
    Nodes::Send to_own_node;
    Arbiter* arbiter;  // If there is one, each attempt needs its consent.
    std::optional<std::chrono::steady_clock::time_point> deadline;  // Later ranks count as a hang.
  };

  // A leader that takes over has the state that made it the leader, and what its node has seen.
  Leader(Config config, const std::optional<proto::JobState>& inherited,
         const proto::JobHistory& seen);

  void admit(const LinkPtr& link, const proto::Join& join, const proto::Introduction& introduction);
  // The arbiter's answer.
  void on_agreed(const proto::JobState& state);
  // Ends the job on all nodes that have joined.
  void give_up(int code, const std::string& reason);
  // Closes its connections, and does nothing from then on.
  void retire();

  bool has_begun() const { return !history_.uid.empty(); }
  bool is_full() const { return joined_.is_full(); }
  bool has_node_at(const std::string& address, std::uint16_t port) const;

  void receive_from_own_node(const proto::ClusterMessage& message) { receive(0, message); }
  // The store's listening socket, for the attempt that is starting.
  FileDescriptor take_store() { return std::move(store_); }
  void when_disconnected(std::function<void()> done) { nodes_.when_disconnected(std::move(done)); }

 private:
  enum class Stage : std::uint8_t { kRendezvous, kRunning, kFinished };

  void carry_on(const proto::JobHistory& history);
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
  std::string going_on() const;
  proto::Ending end_attempt();
  void finish(const proto::Ending& ending);
  void stop_timers();

  boost::asio::io_context& io_;
  const JobSpec& job_;
  const ClusterOptions& cluster_;
  std::string address_;
  Arbiter* arbiter_;
  NodeList joined_;
  Nodes nodes_;
  Supervisor supervisor_;
  HangDetector hang_detector_;
  bool serves_store_;
  bool has_given_up_store_ = false;
  std::chrono::steady_clock::time_point started_;
  Stage stage_ = Stage::kRendezvous;
  proto::JobHistory history_;
  bool is_last_call_over_ = false;
  std::set<std::string> awaited_;    // The old leader's nodes that have not joined this one yet.
  std::vector<proto::Peer> agreed_;  // The nodes with which the next attempt may start.
  bool awaits_arbiter_ = false;
  bool has_taken_over_ = false;  // Until the first attempt after that.
  FileDescriptor store_;
  std::vector<std::string> check_messages_;  // By rank. Only for `ddplaunch check`.
  Timer policy_timer_{io_};
  Timer deadline_{io_};
  Timer join_timer_{io_};
  Timer last_call_{io_};
  Timer reminder_{io_};
  Timer takeover_timer_{io_};
};

}  // namespace ddplaunch
