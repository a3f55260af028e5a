#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/environment.h"
#include "launcher/cluster/command_line.h"
#include "launcher/cluster/gpus.h"

namespace ddplaunch {

// The resources of this node.
struct Node {
  int cores = 1;
  std::vector<Gpu> gpus;
  bool worker_has_cuda = false;
};

// The resources that one rank gets.
struct RankPlacement {
  std::string device = "cpu";
  std::optional<std::string> visible_gpus{};  // Unset leaves CUDA_VISIBLE_DEVICES as it is.
  std::vector<int> cpus{};                    // If empty, the rank may run on any CPU.
};

// What to start on this node.
struct NodePlan {
  int ranks = 1;
  int threads_per_rank = 1;
  Settings settings;  // With `device` decided.
  std::vector<RankPlacement> placements;
  std::optional<std::string> note;  // What --device auto chose, and why.
};

// Throws a usage Error if the node cannot do what the command line asks.
NodePlan plan_node(const CommandLine& line, bool runs_trainer, const Node& node,
                   const Variables& environment);

}  // namespace ddplaunch
