#pragma once

#include <cstdint>
#include <vector>

#include "worker/autograd/graph.h"
#include "worker/parallel/replica.h"

namespace ddplaunch {

// Carries out ReplicaOptions::static_graph: it knows when a backward needs neither a walk of its
// graph nor a handshake that blocks, and it catches a graph that departs from the earlier ones.
class StaticGraph {
 public:
  // `replicas` are those that the call may reach.
  static bool applies_to(const std::vector<Replica*>& replicas);
  // Whether the replicas have changed in a way that the ranks must compare.
  static bool need_handshake(const std::vector<Replica*>& replicas);

  // Walks the graph only if it may have more in it than the replicas' parameters, and now and then.
  // The result lists every trainable parameter either way. Throws Error for a departure.
  Graph graph_of(const at::Tensor& loss, const std::vector<Replica*>& replicas, bool must_reach);
  // After a backward whose buckets have not all been filled.
  static void require_all_reached(const std::vector<Replica*>& replicas);

  // From the latest handshake that has blocked.
  double nominal_weight = 1;
  bool have_same_places = false;

 private:
  std::int64_t calls_ = 0;
  std::int64_t latest_node_number_ = 0;
  bool needs_every_walk_ = false;
};

}  // namespace ddplaunch
