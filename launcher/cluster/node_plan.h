#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/environment.h"
#include "launcher/cluster/command_line.h"
#include "launcher/cluster/gpus.h"

namespace ddplaunch {

// What this node has to offer.
struct Node {
  int cores = 1;
  std::vector<Gpu> gpus;
  bool worker_has_cuda = false;
};

// What one rank gets of it.
struct RankPlacement {
  std::string device = "cpu";
  std::optional<std::string> visible_gpus{};  // Unset leaves CUDA_VISIBLE_DEVICES as it is.
  std::vector<int> cpus{};                    // Empty leaves it free to run on any.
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
