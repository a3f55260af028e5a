#pragma once

#include <map>
#include <string>
#include <vector>

#include "worker/checkpoint/tracked.h"

namespace ddplaunch {

// The tensors of the two files that one rank writes.
struct RankFiles {
  std::map<std::string, at::Tensor> shared;
  std::map<std::string, at::Tensor> own;
  std::map<std::string, at::Tensor> replicated;  // Only in a snapshot.
  bool has_shards = false;                       // Or partitions.
  bool has_partitions = false;
  std::string layout;  // Keys and sizes. Must match on all ranks, or the checkpoint is incomplete.
};

// Selects this rank's tensors, as plan_save decides. For a snapshot, which has `place`, the ranks
// of each node divide the replicated tensors among themselves.
RankFiles select_rank_files(const StateDict& state, const ProcessGroup& group,
                            const ParameterRegistry& registry, const RankInfo* place = nullptr);

// Collective. Throws Error if the ranks' layouts differ.
void require_same_layout(const RankFiles& files, const ProcessGroup& group);

// Collective. The keys of which only rank 0's value is saved, though other ranks have another.
std::vector<std::string> find_unequal(const StateDict& state, const ProcessGroup& group,
                                      const ParameterRegistry& registry);

}  // namespace ddplaunch
