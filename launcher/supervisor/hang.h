#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "proto/status_table.h"

namespace ddplaunch {

// A live rank, as the launcher finds it.
struct RankState {
  int rank = 0;
  proto::Progress progress{};
  bool stopped = false;  // By SIGSTOP or its like.
};

// The ranks that the others wait for.
struct Hang {
  std::vector<RankState> stuck_ranks;
  bool others_are_ahead = true;  // False if no rank is behind any other.
  std::chrono::milliseconds timeout{};
  std::string stack{};             // Of the first laggard.
  bool output_is_blocked = false;  // For the first laggard.
};

Hang find_stuck_ranks(std::vector<RankState> live_ranks);

// A live rank that has not come as far as that many collectives.
std::optional<int> find_behind(std::vector<RankState> live_ranks, std::uint64_t calls);

// Turns looks at a job's progress into a verdict. It counts looks and not time, so that a job which
// a scheduler has suspended, launcher and all, does not hang on waking.
class StallCounter {
 public:
  static constexpr int kPollsPerTimeout = 4;

  // `progress` is anything that changes when the job moves, or nothing if it cannot be hanging.
  // True once it has been the same for a whole timeout.
  bool update(std::optional<std::uint64_t> progress);

 private:
  std::optional<std::uint64_t> last_;
  int unchanged_polls_ = 0;
};

}  // namespace ddplaunch
