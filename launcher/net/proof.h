#pragma once

#include <string>
#include <string_view>

#include "launcher/cluster/cluster_options.h"

// How two launchers show each other that they have the job's secret, without sending it.
namespace ddplaunch {

std::string new_nonce();

// It holds for one side of one connection, so it is of no use to whoever overhears it.
struct Proofs {
  Proofs(const ClusterOptions& cluster, std::string_view leaders_nonce,
         std::string_view nodes_nonce);

  std::string of_node;
  std::string of_leader;
};

// Takes as long wherever they differ.
bool is_same_proof(std::string_view one, std::string_view other);

}  // namespace ddplaunch
