#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "worker/metrics/metrics.h"
#include "worker/metrics/phase_timer.h"

// What rank 0 prints when every rank has finished: the last metrics, and a row for each rank.
namespace ddplaunch {

// This rank's part, encoded for print_closing.
std::string rank_summary(const ProcessGroup& group, PhaseTimer& timer, Metrics& metrics);

void print_closing(Metrics& metrics, std::int64_t steps, bool is_finished,
                   const std::vector<std::string>& summaries);

}  // namespace ddplaunch
