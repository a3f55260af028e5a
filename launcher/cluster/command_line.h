#pragma once

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/settings.h"
#include "launcher/cluster/numa.h"
#include "launcher/output/log_layout.h"

namespace ddplaunch {

struct Endpoint {
  std::string host;                  // As the user gave it.
  std::vector<std::uint16_t> ports;  // A launcher there listens on the first free one.

  bool operator==(const Endpoint&) const = default;
};

// How a job's launchers find each other.
struct ClusterOptions {
  int min_nodes = 1;
  int max_nodes = 1;
  std::optional<int> node_rank;  // If unset, the leader assigns it in order of arrival.
  std::optional<bool> is_host;   // Whether this is node 0, if there is no node_rank.
  // Node 0's, and then any at which a job that has lost node 0 may be. Or those of etcd's servers.
  std::vector<Endpoint> endpoints;
  bool uses_etcd = false;
  std::string etcd_prefix = "/ddplaunch";
  bool may_fail_over = false;  // Another node takes over if the leader is lost.
  bool only_joins = false;     // This launcher replaces a lost one, and never founds the job.
  std::optional<std::string> local_address;
  std::string job = "none";
  std::string secret;
  std::vector<std::string> expected_hosts;  // By node rank, if a scheduler lists them.

  std::chrono::milliseconds join_timeout = std::chrono::minutes(10);
  std::chrono::milliseconds last_call = std::chrono::seconds(5);  // The wait after min_nodes join.
  std::chrono::milliseconds heartbeat_timeout = std::chrono::seconds(15);

  // If srun has started several launchers on this host, each is a node with one rank.
  int host_task = 0;
  int host_tasks = 1;
  std::vector<std::string> warnings;

  bool spans_nodes() const { return max_nodes > 1; }
  // Whether every launcher listens, and says where when it joins.
  bool introduces_nodes() const { return may_fail_over || uses_etcd; }
  // How long a node without a leader looks for the others.
  std::chrono::milliseconds failover_timeout() const {
    return std::min(join_timeout, 3 * heartbeat_timeout);
  }
  // Nothing if the first launcher that can listen on the address becomes node 0.
  std::optional<bool> is_node_0() const { return node_rank ? node_rank == 0 : is_host; }
};

inline constexpr int kMaxRanksPerNode = 4096;

struct RankCount {
  enum Mode : std::uint8_t { kUnstated, kAuto, kCores, kGpus, kExactly };
  Mode mode = kUnstated;
  int ranks = 0;  // With kExactly.
};

struct CheckOptions {
  bool json = false;
  std::optional<std::string> junit_file;
  std::chrono::milliseconds time_limit = std::chrono::minutes(2);
};

// A subcommand about a job that has been started.
struct JobQuery {
  enum Verb : std::uint8_t { kStatus, kLogs, kStacks, kStop, kWait, kCheckpoint };
  Verb verb = kStatus;
  std::optional<std::string> job{};
  bool json = false;
  bool follow = false;
};

struct Inspection {
  std::string directory;
  bool json = false;
};

struct Supervision {
  int max_restarts = 0;
  std::optional<std::chrono::milliseconds> shutdown_timeout;
  std::chrono::milliseconds hang_timeout = std::chrono::minutes(20);  // Zero is none.
  std::chrono::milliseconds time_limit{};                             // Zero is none.
  std::set<int> stop_signals{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
  std::optional<int> debug_rank;
  bool standby = true;
};

// What the ranks are told about their job.
struct Naming {
  std::string role = "default";
  std::optional<std::string> run_id;
  // The next two fields are for a job on one node.
  std::optional<std::string> master_addr;
  std::uint16_t master_port = 0;  // 0 takes a free one.
};

struct CommandLine {
  // Subcommands. If one of them is set, there is no program.
  std::optional<CheckOptions> check;
  std::optional<JobQuery> query;
  std::optional<Inspection> inspection;
  std::optional<std::string> new_project;

  RankCount nproc;
  Settings settings;
  Supervision supervision;
  Naming naming;
  ClusterOptions cluster;
  LogOptions logs;
  std::optional<NumaBinding> numa_binding;
  bool virtual_local_rank = false;
  bool detach = false;
  bool dry_run = false;

  bool python_module = false;
  bool no_python = false;
  std::string program;
  std::vector<std::string> arguments;

  // Whether the ranks may be started again, after a failure or on other nodes.
  bool may_restart() const {
    return supervision.max_restarts > 0 || cluster.min_nodes < cluster.max_nodes;
  }
};

}  // namespace ddplaunch
