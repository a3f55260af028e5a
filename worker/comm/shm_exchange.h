#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "worker/comm/shm_segment.h"

namespace ddplaunch {

// Passes pieces of data between the ranks of one host, in rounds: every rank fills its outbox, all
// meet, and every rank reads the others'. A rank has two boxes and uses them in turn, so a fast
// rank can fill the next while a slow one still reads the last, and one meeting a round is enough.
class ShmExchange {
 public:
  // Small enough for the boxes in use to stay in a core's cache.
  static constexpr std::size_t kBoxBytes = std::size_t{128} << 10U;
  static std::size_t segment_bytes(int ranks);

  // With `spin`, a rank polls for a moment before it sleeps. That needs a core for each rank.
  ShmExchange(std::shared_ptr<const ShmSegment> segment, int rank, int ranks, bool spin);

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  std::byte* outbox() const { return box(rank_, round_ + 1); }

  // Ends the round. Throws, now and ever after, if a rank is in another `call`, has gone, or has
  // neither come nor made progress for `timeout`.
  void meet(std::string_view call, std::chrono::milliseconds timeout);

  // What `rank` put in its outbox before the last meeting. Good until the next one.
  std::byte* inbox(int rank) const { return box(rank, round_); }

  // Starts afresh the timeout of the ranks that wait for this one.
  void note_progress();

 private:
  struct Gate;
  struct Seat;

  Gate& gate() const;
  Seat& seat(int rank) const;
  std::byte* box(int rank, std::uint32_t round) const;
  bool is_open() const;
  void spin_until_open() const;
  void sleep_until_open(std::string_view call, std::chrono::milliseconds timeout) const;
  std::vector<int> late_ranks() const;
  void require_same_call() const;

  std::shared_ptr<const ShmSegment> segment_;
  int rank_;
  int ranks_;
  bool spin_;
  std::uint32_t round_ = 0;  // Wraps around, as do the counters in shared memory.
  std::exception_ptr failure_;
};

// One collective on its way through the exchange.
struct ShmCall {
  ShmExchange& exchange;
  std::string description;
  std::chrono::milliseconds timeout;

  void meet() const { exchange.meet(description, timeout); }
};

}  // namespace ddplaunch
