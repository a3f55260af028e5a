#include "launcher/leader/hang_detector.h"

#include <algorithm>
#include <utility>

namespace ddplaunch {
namespace {

std::vector<RankState> live_states(const Nodes::Details& details) {
  std::vector<RankState> live;
  for (const proto::RankDetails& rank : details) {
    if (rank.status.state == "exited") continue;
    live.push_back({rank.status.rank, rank.progress, rank.status.state == "stopped"});
  }
  return live;
}

}  // namespace

HangDetector::HangDetector(boost::asio::io_context& io, Nodes& nodes,
                           std::chrono::milliseconds timeout, bool ranks_are_trainers,
                           OnHang on_hang)
    : nodes_(nodes),
      timeout_(timeout),
      ranks_are_trainers_(ranks_are_trainers),
      on_hang_(std::move(on_hang)),
      timer_(io) {}

void HangDetector::begin() {
  end();
  stall_counter_ = {};
  if (timeout_.count() > 0) poll();
}

void HangDetector::end() {
  ++generation_;
  timer_.cancel();
}

void HangDetector::request_status(const proto::StatusRequest& request,
                                  std::function<void(const Nodes::Details&)> done) {
  nodes_.request_status(request, [this, generation = generation_,
                                  done = std::move(done)](const Nodes::Details& details) {
    if (generation == generation_) done(details);
  });
}

// NOLINTBEGIN(misc-no-recursion): each call comes from the event loop.
void HangDetector::poll() {
  request_status({}, [this](const Nodes::Details& details) {
    const std::vector<RankState> live = live_states(details);
    std::uint64_t activity = details.size() - live.size();
    for (const RankState& rank : live) activity += rank.progress.calls + rank.progress.beats;
    // For a program that is not a trainer, we know only whether it is stopped.
    const bool may_hang = ranks_are_trainers_ || std::ranges::any_of(live, &RankState::stopped);
    if (stall_counter_.update(may_hang ? std::optional(activity) : std::nullopt)) {
      report(details);
    } else {
      timer_.start(
          std::max(timeout_ / StallCounter::kPollsPerTimeout, std::chrono::milliseconds(1)),
          [this] { poll(); });
    }
  });
}
// NOLINTEND(misc-no-recursion)

void HangDetector::report() {
  request_status({}, [this](const Nodes::Details& details) { report(details); });
}

void HangDetector::report(const Nodes::Details& details) {
  Hang hang = find_stuck_ranks(live_states(details));
  if (hang.stuck_ranks.empty()) return;
  hang.timeout = timeout_;
  const int first = hang.stuck_ranks.front().rank;
  request_status({.wants_stacks = true, .only_of = first},
                 [this, hang, first](const Nodes::Details& again) mutable {
                   std::string messages;
                   for (const proto::RankDetails& rank : again) {
                     if (rank.status.rank != first) continue;
                     hang.stack = rank.stack;
                     hang.output_is_blocked = rank.output_is_blocked;
                     messages = rank.said;
                   }
                   on_hang_(hang, messages);
                 });
}

void HangDetector::find_behind(const proto::Progress& other, std::function<void(int)> on_found) {
  request_status({}, [other, on_found = std::move(on_found)](const Nodes::Details& details) {
    if (const auto rank = ddplaunch::find_behind(live_states(details), other)) on_found(*rank);
  });
}

}  // namespace ddplaunch
