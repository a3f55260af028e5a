#pragma once

#include <string>
#include <string_view>

#include "proto/status_table.h"

namespace ddplaunch {

// For a log, where rank 0 prints the metrics.
std::string plain_progress(const proto::TrainingProgress& progress);

struct Terminal {
  int columns = 80;
  bool has_colour = false;
};

// As much as fits on one line, the most useful parts first. `metrics` has one metric on each line.
std::string live_progress(const proto::TrainingProgress& progress, std::string_view metrics,
                          const Terminal& terminal);

}  // namespace ddplaunch
