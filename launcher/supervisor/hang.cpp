#include "launcher/supervisor/hang.h"

#include <algorithm>
#include <tuple>

namespace ddplaunch {
namespace {

// Sorts the most suspect rank first. A stopped rank is always to blame. Of two ranks at the same
// call, the one outside the collective is not waiting for the other. If a rank's GPU is behind,
// what its host is doing does not matter.
auto position(const RankState& state) {
  const proto::Progress& progress = state.progress;
  return std::tuple(!state.stopped, progress.calls_reached(),
                    progress.unreached_call > 0 || progress.waiting);
}

}  // namespace

Hang find_stuck_ranks(std::vector<RankState> live_ranks) {
  if (live_ranks.empty()) return {};
  const auto last = position(std::ranges::min(live_ranks, {}, position));
  const auto ahead =
      std::erase_if(live_ranks, [&](const RankState& state) { return position(state) != last; });
  return {.stuck_ranks = std::move(live_ranks), .others_are_ahead = ahead > 0};
}

std::optional<int> find_behind(std::vector<RankState> live_ranks, std::uint64_t calls) {
  const Hang hang = find_stuck_ranks(std::move(live_ranks));
  if (hang.stuck_ranks.empty()) return std::nullopt;
  const RankState& last = hang.stuck_ranks.front();
  return last.stopped || last.progress.calls_reached() < calls ? std::optional(last.rank)
                                                               : std::nullopt;
}

bool StallCounter::update(std::optional<std::uint64_t> progress) {
  unchanged_polls_ = progress && progress == last_ ? unchanged_polls_ + 1 : 0;
  last_ = progress;
  return unchanged_polls_ >= kPollsPerTimeout;
}

}  // namespace ddplaunch
