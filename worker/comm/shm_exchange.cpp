#include "worker/comm/shm_exchange.h"

#include <fmt/ranges.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <limits>
#include <utility>

#include "common/error.h"

namespace ddplaunch {
namespace {

using Clock = std::chrono::steady_clock;
using Word = std::atomic<std::uint32_t>;

constexpr std::size_t kCacheLine = 64;
// Waking a sleeper costs tens of microseconds, which stops mattering after a wait this long.
constexpr std::chrono::milliseconds kSpinTime(2);
constexpr std::chrono::microseconds kSpinBeforeYielding(20);
// How often a sleeper looks for ranks that have gone.
constexpr std::chrono::milliseconds kNap(100);

// std::atomic's own wait is private to a process, and has no timeout.
void futex_wait(Word& word, std::uint32_t while_equal_to, std::chrono::nanoseconds under_a_second) {
  const timespec limit{.tv_sec = 0, .tv_nsec = under_a_second.count()};
  syscall(SYS_futex, &word, FUTEX_WAIT, while_equal_to, &limit, nullptr, 0);
}

void futex_wake_all(Word& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, std::numeric_limits<int>::max(), nullptr, nullptr, 0);
}

}  // namespace

// The segment holds the Gate, then a Seat for each rank, then two boxes for each rank.
struct ShmExchange::Gate {
  alignas(kCacheLine) Word arrivals;
  alignas(kCacheLine) Word last_round_opened;
  Word sleepers;
};

struct ShmExchange::Seat {
  using Call = std::array<char, kCacheLine>;

  alignas(kCacheLine) Word round;
  Word progress;
  alignas(kCacheLine) std::array<Call, 2> calls;  // Used in turn, as the boxes are.
};

std::size_t ShmExchange::segment_bytes(int ranks) {
  return sizeof(Gate) + static_cast<std::size_t>(ranks) * (sizeof(Seat) + 2 * kBoxBytes);
}

ShmExchange::ShmExchange(std::shared_ptr<const ShmSegment> segment, int rank, int ranks, bool spin)
    : segment_(std::move(segment)), rank_(rank), ranks_(ranks), spin_(spin) {}

ShmExchange::Gate& ShmExchange::gate() const { return *reinterpret_cast<Gate*>(segment_->data()); }

ShmExchange::Seat& ShmExchange::seat(int rank) const {
  return reinterpret_cast<Seat*>(segment_->data() + sizeof(Gate))[rank];
}

std::byte* ShmExchange::box(int rank, std::uint32_t round) const {
  const std::size_t boxes = sizeof(Gate) + static_cast<std::size_t>(ranks_) * sizeof(Seat);
  return segment_->data() + boxes + (2 * static_cast<std::size_t>(rank) + round % 2) * kBoxBytes;
}

void ShmExchange::note_progress() { seat(rank_).progress.fetch_add(1, std::memory_order_relaxed); }

void ShmExchange::meet(std::string_view call, std::chrono::milliseconds timeout) {
  if (failure_) std::rethrow_exception(failure_);
  ++round_;
  Seat::Call text{};
  call.copy(text.data(), text.size() - 1);
  seat(rank_).calls[round_ % 2] = text;
  seat(rank_).round = round_;
  try {
    if (++gate().arrivals == round_ * static_cast<std::uint32_t>(ranks_)) {
      // A sleeper counts itself before the kernel rereads this word, so no wake-up is lost.
      gate().last_round_opened = round_;
      if (gate().sleepers > 0) futex_wake_all(gate().last_round_opened);
    } else {
      if (spin_) spin_until_open();
      if (!is_open()) sleep_until_open(call, timeout);
    }
    require_same_call();
  } catch (const Error&) {
    failure_ = std::current_exception();
    throw;
  }
}

bool ShmExchange::is_open() const { return gate().last_round_opened == round_; }

void ShmExchange::spin_until_open() const {
  const auto start = Clock::now();
  while (!is_open()) {
    const auto waited = Clock::now() - start;
    if (waited > kSpinTime) return;
    // Other jobs may share our cores, and the rank that we wait for may be queued behind us.
    if (waited > kSpinBeforeYielding) sched_yield();
  }
}

void ShmExchange::sleep_until_open(std::string_view call, std::chrono::milliseconds timeout) const {
  auto deadline = Clock::now() + timeout;
  std::uint32_t progress_seen = 0;
  while (true) {
    ++gate().sleepers;
    futex_wait(gate().last_round_opened, round_ - 1, std::min(kNap, timeout));
    --gate().sleepers;
    if (is_open()) return;

    for (int rank = 0; rank < ranks_; ++rank) {
      // Look at the gate last: the rank may have passed through it and left in good order.
      if (rank != rank_ && !segment_->is_present(rank) && !is_open()) {
        throw PeerError(
            "rank {} has ended, but this rank still waits for it in {}. Every rank must make the "
            "same collective calls, so look for an early return or a loop of another length.",
            rank, call);
      }
    }

    const std::vector<int> late = late_ranks();
    std::uint32_t progress = 0;
    for (const int rank : late) progress += seat(rank).progress;
    if (std::exchange(progress_seen, progress) != progress) deadline = Clock::now() + timeout;
    if (Clock::now() >= deadline && !is_open()) {
      throw PeerError(
          "timed out after {:g} s waiting for rank {} in {}. If that rank is busy and not stuck, "
          "have it call ctx.heartbeat(), or raise --collective-timeout.",
          std::chrono::duration<double>(timeout).count(), fmt::join(late, ", "), call);
    }
  }
}

std::vector<int> ShmExchange::late_ranks() const {
  std::vector<int> late;
  for (int rank = 0; rank < ranks_; ++rank) {
    if (seat(rank).round != round_) late.push_back(rank);
  }
  return late;
}

void ShmExchange::require_same_call() const {
  const Seat::Call& first = seat(0).calls[round_ % 2];
  for (int rank = 1; rank < ranks_; ++rank) {
    if (const Seat::Call& other = seat(rank).calls[round_ % 2]; other != first) {
      throw Error(
          "the ranks are out of step: rank 0 is in {} and rank {} is in {}. Every rank must make "
          "the same collective calls in the same order, with tensors of one size and dtype.",
          first.data(), rank, other.data());
    }
  }
}

}  // namespace ddplaunch
