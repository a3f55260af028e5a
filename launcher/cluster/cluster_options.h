#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace ddplaunch {

// How a job's launchers find each other.
struct ClusterOptions {
  int min_nodes = 1;
  int max_nodes = 1;
  std::optional<int> node_rank;      // If unset, the leader assigns it in order of arrival.
  std::string address;               // Node 0's address, as the user gave it.
  std::vector<std::uint16_t> ports;  // Node 0 listens on the first free one.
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
  std::optional<std::string> warning;

  bool spans_nodes() const { return max_nodes > 1; }
};

}  // namespace ddplaunch
