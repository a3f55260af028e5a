#pragma once

#include <unordered_set>
#include <vector>

#include "worker/model/parameter_registry.h"

namespace ddplaunch {

// The second half of a reduction with hybrid sharding. A reduce-scatter has summed each gradient
// over the shard group. This sums the shards over the ranks that have copies of them, while
// backward goes on. If no other rank has a copy, it does nothing.
class CrossReplicaReducer {
 public:
  CrossReplicaReducer(const DeviceMesh& mesh, ParameterRegistry& registry)
      : mesh_(mesh), registry_(registry) {}

  bool shards_have_copies() const { return mesh_.shard().size() < mesh_.world().size(); }

  // Call it before each backward.
  void begin() { started_.clear(); }
  // Collective. Takes over each parameter's .grad(), unless it has done so in this backward. An
  // undefined gradient counts as zeros.
  void start(const Tensors& parameters, bool in_bfloat16);
  // Puts the sums into .grad().
  void finish();

 private:
  struct InFlight {
    Tensors parameters;
    PendingReduction sums;
  };

  const DeviceMesh& mesh_;
  ParameterRegistry& registry_;
  std::unordered_set<TensorId> started_;
  std::vector<InFlight> in_flight_;
};

}  // namespace ddplaunch
