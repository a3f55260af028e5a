#include "launcher/supervisor/hang.h"

#include <algorithm>
#include <tuple>

namespace ddplaunch {
namespace {

// A stopped rank is to blame wherever it is. Of two that have reached the same calls, the one that
// is not in a collective is not waiting for the other. Where the GPU is behind, it does not matter
// what the host is doing.
auto position(const RankState& state) {
  const proto::Progress& progress = state.progress;
  return std::tuple(!state.stopped, progress.calls_reached(),
                    progress.unreached_call > 0 || progress.waiting);
}

}  // namespace

Hang find_laggards(std::vector<RankState> live_ranks) {
  if (live_ranks.empty()) return {};
  const auto last = position(std::ranges::min(live_ranks, {}, position));
  const auto ahead =
      std::erase_if(live_ranks, [&](const RankState& state) { return position(state) != last; });
  return {.laggards = std::move(live_ranks), .singled_out = ahead > 0};
}

std::optional<int> find_behind(std::vector<RankState> live_ranks, std::uint64_t calls) {
  const Hang hang = find_laggards(std::move(live_ranks));
  if (hang.laggards.empty()) return std::nullopt;
  const RankState& last = hang.laggards.front();
  return last.stopped || last.progress.calls_reached() < calls ? std::optional(last.rank)
                                                               : std::nullopt;
}

bool HangWatch::look(std::optional<std::uint64_t> progress) {
  looks_unchanged_ = progress && progress == last_ ? looks_unchanged_ + 1 : 0;
  last_ = progress;
  return looks_unchanged_ >= kLooksPerTimeout;
}

}  // namespace ddplaunch
