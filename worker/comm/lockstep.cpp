#include "worker/comm/lockstep.h"

#include <algorithm>
#include <map>
#include <thread>
#include <utility>

#include "common/error.h"

namespace ddplaunch {

Lockstep::Waiting::Waiting(Lockstep& lockstep) : lockstep_(lockstep) {
  lockstep_.board_.set_waiting(lockstep_.seat_, true);
}

Lockstep::Waiting::~Waiting() {
  lockstep_.waited_ += std::chrono::steady_clock::now() - start_;
  lockstep_.board_.set_waiting(lockstep_.seat_, false);
}

Lockstep::Lockstep(proto::StatusTable board, const RankInfo& info)
    : board_(std::move(board)),
      seat_(info.local_rank),
      seats_(info.local_world_size),
      first_rank_(info.rank - info.local_rank) {}

// If any two calls differ, so do those of two neighbours. Each posts its own before it looks at
// the other's, so the later of the two is sure to see both, and stops before it communicates.
std::uint64_t Lockstep::begin(std::string_view call) const {
  digest_ = digest_ * 31 + std::hash<std::string_view>()(call);
  const std::uint64_t number = board_.begin_call(seat_, call);
  for (const int neighbour : {seat_ - 1, seat_ + 1}) {
    if (neighbour < 0 || neighbour >= seats_) continue;
    const auto theirs = board_.call_at(neighbour, number);
    if (theirs && theirs != board_.call_at(seat_, number)) refuse(number);
  }
  return number;
}

void Lockstep::refuse(std::uint64_t number) const {
  // The majority says which of the two is wrong, so give the rest a moment to arrive.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  std::vector<std::string> calls(static_cast<std::size_t>(seats_));
  while (true) {
    for (int seat = 0; seat < seats_; ++seat) {
      if (auto call = board_.call_at(seat, number)) calls[static_cast<std::size_t>(seat)] = *call;
    }
    if (std::ranges::count(calls, "") == 0 || std::chrono::steady_clock::now() > deadline) break;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }

  auto [majority, dissenter] = find_dissent(calls);
  if (calls[majority] == kEndOfJob) std::swap(majority, dissenter);
  const int right = first_rank_ + static_cast<int>(majority);
  const int wrong = first_rank_ + static_cast<int>(dissenter);
  if (calls[dissenter] == kEndOfJob) {
    throw RankError(
        wrong,
        Error("rank {} has ended, but rank {} waits for it in {}. Every rank must make the "
              "same collective calls, so look for an early return or a loop of another length.",
              wrong, right, calls[majority]));
  }
  throw RankError(
      wrong,
      Error("the ranks are out of step: rank {} is in {} and rank {} is in {}. Every rank "
            "must make the same collective calls in the same order, with tensors of one size "
            "and dtype.",
            right, calls[majority], wrong, calls[dissenter]));
}

Dissent find_dissent(const std::vector<std::string>& answers) {
  std::map<std::string_view, int> votes;
  for (const std::string& answer : answers) votes[answer] += answer.empty() ? 0 : 1;
  const auto majority = std::ranges::max_element(
      answers, {}, [&](const std::string& answer) { return votes[answer]; });
  const auto dissenter = std::ranges::find_if(
      answers, [&](const std::string& answer) { return !answer.empty() && answer != *majority; });
  return {.majority = static_cast<std::size_t>(majority - answers.begin()),
          .dissenter = static_cast<std::size_t>(dissenter - answers.begin())};
}

}  // namespace ddplaunch
