#pragma once

#include <map>
#include <optional>
#include <string>

#include "worker/checkpoint/tracked.h"

namespace ddplaunch {

// The tensors of the two files that one rank writes.
struct RankFiles {
  std::map<std::string, at::Tensor> shared;
  std::map<std::string, at::Tensor> own;
  bool has_shards = false;
  std::string layout;  // Keys and sizes. Must match on all ranks, or the checkpoint is incomplete.
};

// Selects this rank's tensors, as plan_save decides.
RankFiles select_rank_files(const StateDict& state, const ProcessGroup& group,
                            const ParameterRegistry& registry);

// Collective. Throws Error if the ranks' layouts differ.
void require_same_layout(const RankFiles& files, const ProcessGroup& group);

// Collective. Returns the key of a small shared value that is not equal on all ranks.
std::optional<std::string> find_unequal(const StateDict& state, const ProcessGroup& group);

}  // namespace ddplaunch
