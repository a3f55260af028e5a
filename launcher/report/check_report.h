#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "proto/cluster.h"
#include "proto/messages.h"

namespace ddplaunch {

// What `ddplaunch check` found.
struct CheckReport {
  enum class Status : std::uint8_t { kPassed, kFailed, kSkipped };
  struct Check {
    std::string name;
    Status status = Status::kSkipped;
    double seconds = 0;  // Of the slowest rank.
  };
  struct Rank {
    int rank = 0;
    proto::DeviceInfo device_info;
    std::optional<proto::PeakMemory> peak;
  };
  struct Failure {
    std::string check;
    std::optional<int> rank;  // Unset if the launcher could start none, or was told to stop.
    std::string message;
  };

  int world_size = 0;
  std::vector<Rank> ranks;  // The ranks that came far enough to send their DeviceInfo.
  std::vector<Check> checks;
  std::vector<proto::AllReduceTime> all_reduce;  // Of the slowest rank.
  std::optional<Failure> failure;
};

CheckReport build_check_report(const proto::Ending& ending);
// For a check that could start no rank.
CheckReport check_report_without_ranks(const std::string& reason);

std::string as_text(const CheckReport& report);
std::string as_json(const CheckReport& report);
std::string as_junit(const CheckReport& report);

}  // namespace ddplaunch
