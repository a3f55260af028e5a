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
  bool stopped = false;  // By SIGSTOP or a similar signal.
};

// The ranks that the others wait for.
struct Hang {
  std::vector<RankState> stuck_ranks;
  bool others_are_ahead = true;  // False if no rank is behind any other.
  std::chrono::milliseconds timeout{};
  std::string stack{};             // Of the first stuck rank.
  bool output_is_blocked = false;  // For the first stuck rank.
  // A rank that waits for the first stuck one, in a collective of a group other than the world.
  std::optional<RankState> waits_in_subgroup{};
  // If set, each stuck rank waits for the next one in some group, and the last for the first.
  bool is_deadlock = false;
};

Hang find_stuck_ranks(std::vector<RankState> live_ranks);

// A live rank that is stopped, or has reached fewer collectives than `other`.
std::optional<int> find_behind(std::vector<RankState> live_ranks, const proto::Progress& other);

// Decides from periodic polls whether a job hangs. It counts polls, not time, so that a job does
// not look hung after a scheduler has suspended it together with its launcher.
class StallCounter {
 public:
  static constexpr int kPollsPerTimeout = 4;

  // `progress` is any value that changes when the job advances, or nothing if no hang is possible.
  // Returns true once the value has not changed for a whole timeout.
  bool update(std::optional<std::uint64_t> progress);

 private:
  std::optional<std::uint64_t> last_;
  int unchanged_polls_ = 0;
};

}  // namespace ddplaunch
