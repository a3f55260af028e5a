#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/cluster/command_line.h"
#include "proto/cluster.h"

namespace ddplaunch {

// The launchers that have joined, numbered in order of arrival. The leader's own launcher is 0.
class NodeList {
 public:
  struct Member {
    proto::Join join;
    proto::Peer peer;                          // Only in a job whose leader can be replaced.
    std::optional<proto::Start> assignment{};  // The node's ranks in the latest attempt.
  };

  NodeList(ClusterOptions options, proto::Join own, proto::Peer peer);

  // Why a launcher cannot join this job. Nothing if it can.
  std::optional<std::string> reason_to_refuse(const proto::Join& join, bool has_begun) const;
  int add(proto::Join join, proto::Peer peer);
  void remove(int member) { members_.erase(member); }

  const std::map<int, Member>& members() const { return members_; }
  std::vector<proto::Peer> peers() const;
  bool is_full() const { return std::ssize(members_) >= options_.max_nodes; }
  bool has_enough() const { return std::ssize(members_) >= options_.min_nodes; }
  // As in "2 of 4 nodes have joined. Missing: nodes 1, 3."
  std::string describe_missing_nodes() const;

  // Gives each node `common` with its own ranks, and returns the world size. The leader's node
  // comes first, because rank 0 serves the store on the leader's socket.
  int assign_ranks(proto::Start common);
  std::string host_of(int rank) const;

 private:
  ClusterOptions options_;
  std::map<int, Member> members_;
  std::map<int, std::string> hosts_by_first_rank_;  // Includes nodes that have been lost.
  int arrivals_ = 0;
};

}  // namespace ddplaunch
