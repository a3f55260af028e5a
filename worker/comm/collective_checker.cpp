#include "worker/comm/collective_checker.h"

#include <algorithm>
#include <map>
#include <thread>

#include "common/error.h"

namespace ddplaunch {
namespace {

RankError ended_too_early(int ended, int waiting, std::string_view call) {
  return {ended,
          Error("rank {} has ended, but rank {} waits for it in {}. Every rank must make the "
                "same collective calls, so look for an early return or a loop of another length.",
                ended, waiting, call)};
}

}  // namespace

CollectiveChecker::CollectiveChecker(const StatusReporter& status, const RankInfo& info,
                                     proto::GroupId group, const std::vector<int>& members)
    : table_(status.table()),
      group_(group),
      own_slot_(info.local_rank),
      rank_of_slot_0_(info.rank - info.local_rank) {
  for (const int member : members) {
    const int slot = member - rank_of_slot_0_;
    if (slot >= 0 && slot < info.local_world_size) slots_.push_back(slot);
  }
}

// If any two members' calls differ, then so do the calls of two neighbours. Each rank publishes its
// call before it reads its neighbours', so the later one sees both and stops in time.
std::uint64_t CollectiveChecker::begin(std::string_view call) const {
  digest_ = digest_ * 31 + std::hash<std::string_view>()(call);
  const std::uint64_t number = table_.begin_call(own_slot_, group_, call);
  const auto own = std::ranges::find(slots_, own_slot_) - slots_.begin();
  for (const auto neighbour : {own - 1, own + 1}) {
    if (neighbour < 0 || neighbour >= std::ssize(slots_)) continue;
    const auto theirs = table_.call_at(slots_.begin()[neighbour], group_, number);
    if (theirs && theirs != table_.call_at(own_slot_, group_, number)) throw_mismatch(number);
  }
  require_none_is_in_another_group(call, number);
  return number;
}

// Another member may have begun a call that this rank has not, in a second group that both are in.
// If it has not begun this call before that one, each of the two would wait for the other.
void CollectiveChecker::require_none_is_in_another_group(std::string_view call,
                                                         std::uint64_t number) const {
  for (const int slot : slots_) {
    const proto::GroupId other = table_.latest_group(slot);
    if (other == group_) continue;
    const auto own_calls = table_.calls_in(own_slot_, other);
    const std::uint64_t their_calls = table_.calls_in(slot, other).value_or(0);
    if (!own_calls || their_calls <= *own_calls || table_.calls_in(slot, group_) >= number) {
      continue;
    }
    const int own = rank_of_slot_0_ + own_slot_;
    const int theirs = rank_of_slot_0_ + slot;
    const std::string their_call =
        table_.call_at(slot, other, their_calls).value_or("a collective");
    if (their_call == kEndOfJob) throw ended_too_early(theirs, own, call);
    if (call == kEndOfJob) throw ended_too_early(own, theirs, their_call);
    throw Error(
        "the ranks are out of step: rank {} is in {} and rank {} is in {}, so each is absent from "
        "the other's call. Two ranks must use the groups that they are both in, and the context, "
        "in the same order.",
        own, call, theirs, their_call);
  }
}

void CollectiveChecker::set_unreached_call(std::uint64_t number) const {
  table_.set_unreached_call(own_slot_, group_, number);
}

void CollectiveChecker::throw_mismatch(std::uint64_t number) const {
  // The majority decides which rank is wrong, so the other members get a moment to arrive.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  std::vector<std::string> calls(slots_.size());
  while (true) {
    for (std::size_t index = 0; index < slots_.size(); ++index) {
      if (auto call = table_.call_at(slots_[index], group_, number)) calls[index] = *call;
    }
    if (std::ranges::count(calls, "") == 0 || std::chrono::steady_clock::now() > deadline) break;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  auto [majority, minority] = find_disagreement(calls);
  if (calls[majority] == kEndOfJob) std::swap(majority, minority);
  const int right = rank_of_slot_0_ + slots_[majority];
  const int wrong = rank_of_slot_0_ + slots_[minority];
  if (calls[minority] == kEndOfJob) throw ended_too_early(wrong, right, calls[majority]);
  throw RankError(
      wrong,
      Error("the ranks are out of step: rank {} is in {} and rank {} is in {}. Every rank "
            "must make the same collective calls in the same order, with tensors of one size "
            "and dtype.",
            right, calls[majority], wrong, calls[minority]));
}

Disagreement find_disagreement(const std::vector<std::string>& answers) {
  std::map<std::string_view, int> counts;
  for (const std::string& answer : answers) counts[answer] += answer.empty() ? 0 : 1;
  const auto majority = std::ranges::max_element(
      answers, {}, [&](const std::string& answer) { return counts[answer]; });
  const auto minority = std::ranges::find_if(
      answers, [&](const std::string& answer) { return !answer.empty() && answer != *majority; });
  return {.majority = static_cast<std::size_t>(majority - answers.begin()),
          .minority = static_cast<std::size_t>(minority - answers.begin())};
}

}  // namespace ddplaunch
