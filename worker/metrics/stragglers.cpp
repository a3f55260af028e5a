#include "worker/metrics/stragglers.h"

#include <fmt/format.h>

#include <algorithm>

namespace ddplaunch {
namespace {

// One evaluation, or a moment on a busy machine, must not count.
constexpr double kSlowFactor = 1.5;
constexpr int kSlowPeriods = 3;
constexpr double kSecondsLost = 1;

}  // namespace

// A wait for the device never makes a rank slow: NCCL makes every device wait for the slowest. But
// a host delays nobody while the others' hosts are waiting for their devices, so their time counts.
std::vector<std::string> Stragglers::add(const std::vector<Period>& periods) {
  std::vector<double> sorted;
  sorted.reserve(periods.size());
  for (const Period& period : periods) {
    sorted.push_back(period.host_seconds + period.device_seconds);
  }
  std::ranges::sort(sorted);
  const double typical = sorted.at((sorted.size() - 1) / 2);
  streaks_.resize(periods.size());

  std::vector<std::string> warnings;
  for (std::size_t rank = 0; rank < streaks_.size(); ++rank) {
    Streak& streak = streaks_[rank];
    if (periods[rank].host_seconds <= kSlowFactor * typical) {
      streak = {.warned = streak.warned};
      continue;
    }
    streak.own_seconds += periods[rank].host_seconds;
    streak.typical_seconds += typical;
    if (++streak.periods < kSlowPeriods || streak.warned ||
        streak.own_seconds - streak.typical_seconds < kSecondsLost) {
      continue;
    }
    streak.warned = true;
    warnings.push_back(fmt::format(
        "rank {} is slower than its peers, and they wait for it: it has taken {:.3g} s over steps "
        "that took them {:.3g} s. Look for work that only it does, slower data, or a busy or "
        "throttled processor.",
        rank, streak.own_seconds, streak.typical_seconds));
  }
  return warnings;
}

}  // namespace ddplaunch
