#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/environment.h"
#include "proto/status_table.h"

namespace ddplaunch {

// Every rank's last call, made when its trainer has returned.
inline constexpr std::string_view kEndOfJob = "the end of the job";

// Posts this rank's progress, and holds its collectives to those of the other ranks on the node.
class Lockstep {
 public:
  // While one lives, the rank is waiting for the others.
  class Waiting {
   public:
    explicit Waiting(Lockstep& lockstep);
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting();

   private:
    Lockstep& lockstep_;
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  };

  Lockstep(proto::StatusTable board, const RankInfo& info);

  // Throws a RankError, with both calls, if another rank has made a different one at this point.
  // Gloo and NCCL would hang, crash or mix up the data. Returns the call's number.
  std::uint64_t begin(std::string_view call) const;
  // Of all calls so far, for ranks that share no board to compare. Many add up without overflow.
  std::int64_t digest() const { return static_cast<std::int64_t>(digest_ >> 24U); }

  void beat() const { board_.beat(seat_); }
  void set_step(std::int64_t step) const { board_.set_step(seat_, step); }
  void publish_stack(std::string_view stack) const { board_.publish_stack(seat_, stack); }
  const proto::StatusTable& board() const { return board_; }
  int seat() const { return seat_; }
  std::chrono::nanoseconds time_waited() const { return waited_; }

 private:
  [[noreturn]] void refuse(std::uint64_t number) const;

  proto::StatusTable board_;
  int seat_;
  int seats_;
  int first_rank_;
  mutable std::uint64_t digest_ = 0;
  std::chrono::nanoseconds waited_{};
};

struct Dissent {
  std::size_t majority;  // The first of those that gave the most common answer.
  std::size_t dissenter;
};

// Empty answers are left out, and at least two of the rest must differ.
Dissent find_dissent(const std::vector<std::string>& answers);

}  // namespace ddplaunch
