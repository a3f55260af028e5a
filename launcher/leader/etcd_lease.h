#pragma once

#include <chrono>
#include <optional>

#include "common/network.h"
#include "launcher/leader/arbiter.h"
#include "launcher/net/etcd_client.h"

namespace ddplaunch {

// etcd decides: the leader is the launcher that holds a lease there. A second key has the job's
// state. It outlives the lease for a while, and only a node that it lists may take over meanwhile.
class EtcdLease : public Arbiter {
 public:
  // Gets this launcher's listening socket, and returns what the other launchers know it as.
  using OnListening = std::function<proto::Peer(Listener)>;

  // Starts to look for the leader, or to become it.
  EtcdLease(boost::asio::io_context& io, const ClusterOptions& cluster, proto::Join join,
            OnListening on_listening, Listeners listeners);

  void agree_on(std::vector<proto::Peer> members, const proto::JobHistory& history) override;
  bool replace_leader(bool has_trained) override;
  void close(bool ends_job, std::function<void()> done) override;

 private:
  using Clock = std::chrono::steady_clock;
  template <class Result>
  using Task = boost::asio::awaitable<Result>;

  struct Leases {
    std::string of_leader;
    std::string of_state;
  };

  Task<void> find_leader();
  Task<bool> try_to_find_leader();
  Task<void> listen();
  Task<bool> try_to_lead(proto::JobState stored);
  Task<void> keep_renewing(Leases leases, Clock::time_point renewed);
  Task<void> store(Leases leases, proto::JobState state);
  Task<void> release(Leases leases, bool ends_job, std::function<void()> done);
  bool holds(const Leases& leases) const;
  void step_down(const std::string& why);

  boost::asio::io_context& io_;
  const ClusterOptions& cluster_;
  proto::Join join_;
  OnListening on_listening_;
  Listeners listeners_;
  std::chrono::seconds time_to_live_;
  EtcdClient client_;
  std::string leader_key_;
  std::string state_key_;
  proto::Peer self_;
  std::optional<Leases> leases_;  // Set while this node leads.
  std::int64_t term_ = 0;
  std::string waiting_for_;
  bool has_trained_ = false;
  bool is_searching_ = false;
  bool is_closed_ = false;
};

}  // namespace ddplaunch
