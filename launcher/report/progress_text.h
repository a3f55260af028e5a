#pragma once

#include <string>
#include <string_view>

#include "proto/progress.h"

namespace ddplaunch {

// For a log, where rank 0 prints the metrics.
std::string plain_progress(const proto::Course& course);

struct Terminal {
  int columns = 80;
  bool has_colour = false;
};

// As much as fits, the most useful parts first. `metrics` has a line for each.
std::string live_progress(const proto::Course& course, std::string_view metrics,
                          const Terminal& terminal);

}  // namespace ddplaunch
