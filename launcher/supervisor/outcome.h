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
  bool enough_nodes_remain = false;  // Enough nodes remain.

  bool has(int rank) const { return rank >= first_rank && rank < first_rank + ranks; }
};

// Why an attempt ended. With none of the first four set, it succeeded.
struct Outcome {
  std::optional<RankExited> blamed{};  // The failure whose code is the job's.
  std::optional<int> stop_signal{};
  std::optional<Hang> hang{};
  std::optional<NodeLost> lost{};
  std::vector<RankExited> exits{};  // In the order in which they came.

  // Every rank has stopped with the job's state saved.
  bool is_saved() const;
  // The ranks were to save at their next step, but have come to the end of their work.
  bool finished_before_stop() const;
  int exit_code() const;
  // Not always the blamed rank, which may only have been the one to notice.
  std::optional<int> root_cause() const;
  bool is_worth_retrying() const;
};

}  // namespace ddplaunch
