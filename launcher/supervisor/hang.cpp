#include "launcher/supervisor/hang.h"

#include <algorithm>
#include <functional>
#include <map>

namespace ddplaunch {
namespace {

using CallsByGroup = std::map<proto::GroupId, std::uint64_t>;

// Whether `one` has reached fewer collectives than `other`, in a group that both are in.
bool is_behind(const CallsByGroup& one, const CallsByGroup& other) {
  return std::ranges::any_of(one, [&](const auto& item) {
    const auto found = other.find(item.first);
    return found != other.end() && item.second < found->second;
  });
}

// Drops the ranks that are not suspects, unless no rank is one.
template <class IsSuspect>
void keep_suspects(std::vector<RankState>& ranks, IsSuspect is_suspect) {
  if (std::ranges::any_of(ranks, is_suspect)) std::erase_if(ranks, std::not_fn(is_suspect));
}

// Whether `other` has not reached the collective that `one` is waiting in.
bool waits_for(const RankState& one, const RankState& other) {
  const CallsByGroup reached = other.progress.calls_reached();
  const auto found = reached.find(one.progress.group);
  return one.progress.waiting && found != reached.end() && found->second < one.progress.calls;
}

// Follows the waits from the first rank. The result is empty unless they lead in a circle.
std::vector<RankState> find_circle(const std::vector<RankState>& ranks) {
  std::vector<RankState> path;
  for (auto next = ranks.begin(); next != ranks.end();) {
    const auto earlier = std::ranges::find(path, next->rank, &RankState::rank);
    if (earlier != path.end()) return {earlier, path.end()};
    path.push_back(*next);
    next = std::ranges::find_if(ranks, [&](const RankState& other) {
      return other.rank != path.back().rank && waits_for(path.back(), other);
    });
  }
  return {};
}

}  // namespace

Hang find_stuck_ranks(std::vector<RankState> live_ranks) {
  if (live_ranks.empty()) return {};
  const std::vector<RankState> all = live_ranks;
  keep_suspects(live_ranks, [](const RankState& state) { return state.stopped; });
  // A rank that is ahead of another member of any of its groups is only waiting for that member.
  CallsByGroup least;
  for (const RankState& state : live_ranks) {
    for (const auto [group, calls] : state.progress.calls_reached()) {
      std::uint64_t& so_far = least.try_emplace(group, calls).first->second;
      so_far = std::min(so_far, calls);
    }
  }
  const auto is_ahead_of_none = [&](const RankState& state) {
    return !is_behind(least, state.progress.calls_reached());
  };
  if (std::ranges::none_of(live_ranks, is_ahead_of_none)) {
    if (std::vector<RankState> circle = find_circle(live_ranks); !circle.empty()) {
      return {.stuck_ranks = std::move(circle), .is_deadlock = true};
    }
  }
  keep_suspects(live_ranks, is_ahead_of_none);
  // Of ranks at the same call, one that is outside the collective is not waiting for the others.
  // If a rank's GPU is behind, it does not matter what its host is doing.
  keep_suspects(live_ranks, [](const RankState& state) {
    return state.progress.unreached_call == 0 && !state.progress.waiting;
  });
  Hang hang{.stuck_ranks = live_ranks, .others_are_ahead = live_ranks.size() < all.size()};
  const auto waiting = std::ranges::find_if(all, [&](const RankState& state) {
    return state.progress.group != proto::kWorldGroup && waits_for(state, live_ranks[0]);
  });
  if (waiting != all.end()) hang.waits_in_subgroup = *waiting;
  return hang;
}

std::optional<int> find_behind(std::vector<RankState> live_ranks, const proto::Progress& other) {
  const Hang hang = find_stuck_ranks(std::move(live_ranks));
  if (hang.stuck_ranks.empty()) return std::nullopt;
  const RankState& last = hang.stuck_ranks.front();
  const bool is_late =
      last.stopped || is_behind(last.progress.calls_reached(), other.calls_reached());
  return is_late ? std::optional(last.rank) : std::nullopt;
}

bool StallCounter::update(std::optional<std::uint64_t> progress) {
  unchanged_polls_ = progress && progress == last_ ? unchanged_polls_ + 1 : 0;
  last_ = progress;
  return unchanged_polls_ >= kPollsPerTimeout;
}

}  // namespace ddplaunch
