#include "launcher/leader/hang_search.h"

#include <algorithm>
#include <utility>

namespace ddplaunch {
namespace {

std::vector<RankState> live_among(const Nodes::Seen& seen) {
  std::vector<RankState> live;
  for (const proto::SeenRank& rank : seen) {
    if (rank.status.state == "exited") continue;
    live.push_back({rank.status.rank, rank.progress, rank.status.state == "stopped"});
  }
  return live;
}

}  // namespace

HangSearch::HangSearch(boost::asio::io_context& io, Nodes& nodes, std::chrono::milliseconds timeout,
                       bool ranks_are_trainers, OnHang on_hang)
    : nodes_(nodes),
      timeout_(timeout),
      ranks_are_trainers_(ranks_are_trainers),
      on_hang_(std::move(on_hang)),
      timer_(io) {}

void HangSearch::begin() {
  end();
  watch_ = {};
  if (timeout_.count() > 0) look();
}

void HangSearch::end() {
  ++era_;
  timer_.cancel();
}

void HangSearch::survey(const proto::Survey& survey, std::function<void(const Nodes::Seen&)> done) {
  nodes_.survey(survey, [this, era = era_, done = std::move(done)](const Nodes::Seen& seen) {
    if (era == era_) done(seen);
  });
}

// NOLINTBEGIN(misc-no-recursion): each call comes from the event loop.
void HangSearch::look() {
  survey({}, [this](const Nodes::Seen& seen) {
    const std::vector<RankState> live = live_among(seen);
    std::uint64_t moves = seen.size() - live.size();
    for (const RankState& rank : live) moves += rank.progress.calls + rank.progress.beats;
    // Of another program we know only whether it is stopped.
    const bool may_hang = ranks_are_trainers_ || std::ranges::any_of(live, &RankState::stopped);
    if (watch_.look(may_hang ? std::optional(moves) : std::nullopt)) {
      report(seen);
    } else {
      timer_.start(std::max(timeout_ / HangWatch::kLooksPerTimeout, std::chrono::milliseconds(1)),
                   [this] { look(); });
    }
  });
}
// NOLINTEND(misc-no-recursion)

void HangSearch::report() {
  survey({}, [this](const Nodes::Seen& seen) { report(seen); });
}

void HangSearch::report(const Nodes::Seen& seen) {
  Hang hang = find_laggards(live_among(seen));
  if (hang.laggards.empty()) return;
  hang.timeout = timeout_;
  const int first = hang.laggards.front().rank;
  survey({.wants_stacks = true, .only_of = first},
         [this, hang, first](const Nodes::Seen& again) mutable {
           std::string said;
           for (const proto::SeenRank& rank : again) {
             if (rank.status.rank != first) continue;
             hang.stack = rank.stack;
             hang.output_is_blocked = rank.output_is_blocked;
             said = rank.said;
           }
           on_hang_(hang, said);
         });
}

void HangSearch::find_behind(std::uint64_t calls, std::function<void(int)> on_found) {
  survey({}, [calls, on_found = std::move(on_found)](const Nodes::Seen& seen) {
    if (const auto rank = ddplaunch::find_behind(live_among(seen), calls)) on_found(*rank);
  });
}

}  // namespace ddplaunch
