#pragma once

#include "worker/metrics/pace.h"
#include "worker/metrics/time_sheet.h"

namespace ddplaunch {

// What a loader keeps up to date.
struct Meters {
  Pace pace;
  TimeSheet time;
};

}  // namespace ddplaunch
