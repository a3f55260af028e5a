#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/cluster/cluster_options.h"
#include "proto/cluster.h"

namespace ddplaunch {

// The launchers that have joined, by the numbers that they got on arrival. The leader's own is 0.
class Membership {
 public:
  struct Member {
    proto::Join join;
    std::optional<proto::Start> assignment{};  // In the latest attempt.
  };

  Membership(ClusterOptions options, proto::Join own);

  // Why a launcher cannot be one of this job's.
  std::optional<std::string> reason_to_refuse(const proto::Join& join) const;
  int add(proto::Join join);
  void remove(int member) { members_.erase(member); }

  const std::map<int, Member>& members() const { return members_; }
  bool is_full() const { return std::ssize(members_) >= options_.max_nodes; }
  bool has_enough() const { return std::ssize(members_) >= options_.min_nodes; }
  // As in "2 of 4 nodes have joined. Missing: nodes 1, 3."
  std::string describe_missing_nodes() const;

  // Numbers the nodes and their ranks anew, and returns the world's size.
  int assign_ranks(int attempt, std::uint16_t store_port);
  std::string host_of(int rank) const;

 private:
  ClusterOptions options_;
  std::map<int, Member> members_;
  std::map<int, std::string> hosts_by_first_rank_;  // It still has those of nodes that are lost.
  int arrivals_ = 0;
};

}  // namespace ddplaunch
