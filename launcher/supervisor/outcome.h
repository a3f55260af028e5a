#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "launcher/supervisor/hang.h"
#include "proto/cluster.h"

namespace ddplaunch {

using proto::RankExited;

// A launcher has gone, and its ranks with it.
struct NodeLost {
  int node = 0;
  int first_rank = 0;
  int ranks = 1;
  std::string how{};
  bool enough_nodes_remain = false;  // The job can continue without this node.

  bool has(int rank) const { return rank >= first_rank && rank < first_rank + ranks; }
};

// Why an attempt ended. If none of the first four fields is set, the attempt succeeded.
struct Outcome {
  std::optional<RankExited> blamed{};  // The failure that gives the job its exit code.
  std::optional<int> stop_signal{};
  std::optional<Hang> hang{};
  std::optional<NodeLost> lost{};
  std::vector<RankExited> exits{};  // In the order in which they came.

  // Every rank has stopped with the job's state saved.
  bool is_saved() const;
  // The ranks were asked to save and stop at their next step, but finished their work first.
  bool finished_before_stop() const;
  int exit_code() const;
  // Not always the blamed rank, which may only have noticed another rank's fault.
  std::optional<int> root_cause() const;
  bool is_worth_retrying() const;
};

}  // namespace ddplaunch
