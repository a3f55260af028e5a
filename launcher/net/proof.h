#pragma once

#include <string>
#include <string_view>

#include "launcher/cluster/cluster_options.h"

// Challenge and response: two launchers prove that they have the job's secret, without sending it.
namespace ddplaunch {

std::string new_nonce();

// Each HMAC is valid for one side of one connection, so an eavesdropper cannot reuse it.
struct Proofs {
  Proofs(const ClusterOptions& cluster, std::string_view leaders_nonce,
         std::string_view nodes_nonce);

  std::string of_node;
  std::string of_leader;
};

// A comparison in constant time.
bool is_same_proof(std::string_view one, std::string_view other);

}  // namespace ddplaunch
