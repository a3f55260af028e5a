#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/environment.h"
#include "worker/status/status_reporter.h"

namespace ddplaunch {

// Every rank's last call, which it makes when its trainer has returned.
inline constexpr std::string_view kEndOfJob = "the end of the job";

// Numbers one group's collectives, and checks that its members on this node make the same ones.
// Gloo and NCCL would hang, crash or mix up the data.
class CollectiveChecker {
 public:
  // `members` are ranks of the world.
  CollectiveChecker(const StatusReporter& status, const RankInfo& info, proto::GroupId group,
                    const std::vector<int>& members);

  // Returns the call's number. Throws a RankError if another member has made a different call,
  // in this group or in another that both are in.
  std::uint64_t begin(std::string_view call) const;
  void set_unreached_call(std::uint64_t number) const;
  // A hash of all calls so far, which lets nodes compare theirs. A sum of many does not overflow.
  std::int64_t digest() const { return static_cast<std::int64_t>(digest_ >> 24U); }

 private:
  void require_none_is_in_another_group(std::string_view call, std::uint64_t number) const;
  [[noreturn]] void throw_mismatch(std::uint64_t number) const;

  const proto::StatusTable& table_;
  proto::GroupId group_;
  int own_slot_;
  int rank_of_slot_0_;
  std::vector<int> slots_;  // Of the members on this node.
  mutable std::uint64_t digest_ = 0;
};

// Two indices into a list of answers that should all be equal.
struct Disagreement {
  std::size_t majority;  // The first that gave the most common answer.
  std::size_t minority;
};

// Ignores empty answers. At least two of the others must differ.
Disagreement find_disagreement(const std::vector<std::string>& answers);

}  // namespace ddplaunch
