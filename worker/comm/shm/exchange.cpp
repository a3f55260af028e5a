#include "worker/comm/shm/exchange.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <filesystem>
#include <limits>
#include <sstream>
#include <utility>

#include "common/error.h"
#include "common/random.h"

namespace ddplaunch {
namespace {

// Each rank locks one byte of the file. The kernel drops the lock when the process ends.
struct flock presence_lock(int rank) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

using Clock = std::chrono::steady_clock;
using Word = std::atomic<std::uint32_t>;

constexpr std::size_t kCacheLine = 64;
// Waking a sleeping rank takes tens of microseconds, which no longer matters after this long.
constexpr std::chrono::milliseconds kSpinTime(2);
constexpr std::chrono::microseconds kSpinBeforeYielding(20);
// How often a sleeping rank checks whether another rank has ended.
constexpr std::chrono::milliseconds kSleepInterval(100);

// std::atomic's own wait works only within one process, and has no timeout.
void futex_wait(Word& word, std::uint32_t while_equal_to, std::chrono::nanoseconds under_a_second) {
  const timespec limit{.tv_sec = 0, .tv_nsec = under_a_second.count()};
  syscall(SYS_futex, &word, FUTEX_WAIT, while_equal_to, &limit, nullptr, 0);
}

void futex_wake_all(Word& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, std::numeric_limits<int>::max(), nullptr, nullptr, 0);
}

}  // namespace

ShmSegment ShmSegment::create(std::size_t bytes, int rank) {
  std::string name = "ddplaunch-" + random_id();
  FileDescriptor file(memfd_create(name.c_str(), MFD_CLOEXEC));
  if (!file || ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    throw Error("cannot create {} bytes of shared memory: {}", bytes, errno_text());
  }
  return {std::move(file), std::move(name), bytes, rank};
}

ShmSegment ShmSegment::open(const std::string& address, std::size_t bytes, int rank) {
  std::string path;
  std::string name;
  std::istringstream(address) >> path >> name;
  // On another host, or in another PID namespace, the same path leads to an unrelated file.
  std::error_code unreadable;
  if (!std::filesystem::read_symlink(path, unreadable).string().starts_with("/memfd:" + name)) {
    throw Error("the first rank's memory is not at {}: the ranks may be in different containers",
                path);
  }
  FileDescriptor file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file) throw Error("cannot open the first rank's memory at {}: {}", path, errno_text());
  return {std::move(file), std::move(name), bytes, rank};
}

ShmSegment::ShmSegment(FileDescriptor file, std::string name, std::size_t bytes, int rank)
    : file_(std::move(file)), name_(std::move(name)), mapping_(nullptr, Unmap{bytes}) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (data == MAP_FAILED) throw Error("cannot map shared memory: {}", errno_text());
  mapping_.reset(static_cast<std::byte*>(data));
  auto lock = presence_lock(rank);
  if (fcntl(file_.get(), F_SETLK, &lock) != 0) {
    throw Error("cannot claim rank {} in shared memory: {}", rank, errno_text());
  }
}

std::string ShmSegment::address() const {
  return fmt::format("/proc/{}/fd/{} {}", getpid(), file_.get(), name_);
}

bool ShmSegment::is_present(int rank) const {
  auto lock = presence_lock(rank);
  return fcntl(file_.get(), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

void ShmSegment::Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

// The segment holds the Barrier, then a Slot for each rank, and then two buffers for each rank.
struct ShmExchange::Barrier {
  alignas(kCacheLine) Word arrivals;
  alignas(kCacheLine) Word last_complete_round;
  Word sleepers;
};

struct ShmExchange::Slot {
  using Call = std::array<char, kCacheLine>;

  alignas(kCacheLine) Word round;
  Word heartbeats;
  alignas(kCacheLine) std::array<Call, 2> calls;  // They alternate, as the buffers do.
};

std::size_t ShmExchange::segment_bytes(int ranks) {
  return sizeof(Barrier) + static_cast<std::size_t>(ranks) * (sizeof(Slot) + 2 * kBufferBytes);
}

ShmExchange::ShmExchange(std::shared_ptr<const ShmSegment> segment, int rank,
                         std::vector<int> world_ranks, bool spin, std::chrono::milliseconds timeout)
    : segment_(std::move(segment)),
      rank_(rank),
      world_ranks_(std::move(world_ranks)),
      spins_(spin),
      timeout_(timeout) {}

ShmExchange::Barrier& ShmExchange::shared() const {
  return *reinterpret_cast<Barrier*>(segment_->data());
}

ShmExchange::Slot& ShmExchange::slot(int rank) const {
  return reinterpret_cast<Slot*>(segment_->data() + sizeof(Barrier))[rank];
}

std::byte* ShmExchange::buffer(int rank, std::uint32_t round) const {
  const std::size_t first = sizeof(Barrier) + world_ranks_.size() * sizeof(Slot);
  return segment_->data() + first + (2 * static_cast<std::size_t>(rank) + round % 2) * kBufferBytes;
}

void ShmExchange::heartbeat() { slot(rank_).heartbeats.fetch_add(1, std::memory_order_relaxed); }

void ShmExchange::barrier(std::string_view call) {
  if (failure_) std::rethrow_exception(failure_);
  ++round_;
  Slot::Call text{};
  call.copy(text.data(), text.size() - 1);
  slot(rank_).calls[round_ % 2] = text;
  slot(rank_).round = round_;

  try {
    if (++shared().arrivals == round_ * static_cast<std::uint32_t>(ranks())) {
      // A rank counts itself as sleeping before the kernel reads this word, so no wake-up is lost.
      shared().last_complete_round = round_;
      if (shared().sleepers > 0) futex_wake_all(shared().last_complete_round);
    } else {
      if (spins_) spin();
      if (!all_have_arrived()) sleep(call);
    }
    require_same_call();
  } catch (const Error&) {
    failure_ = std::current_exception();
    throw;
  }
}

bool ShmExchange::all_have_arrived() const { return shared().last_complete_round == round_; }

void ShmExchange::spin() const {
  const auto start = Clock::now();
  while (!all_have_arrived()) {
    const auto waited = Clock::now() - start;
    if (waited > kSpinTime) return;
    // Other jobs may share our cores, and the rank that we wait for may be queued behind us.
    if (waited > kSpinBeforeYielding) sched_yield();
  }
}

void ShmExchange::sleep(std::string_view call) const {
  auto deadline = Clock::now() + timeout_;
  std::uint32_t heartbeats_seen = 0;
  while (true) {
    ++shared().sleepers;
    futex_wait(shared().last_complete_round, round_ - 1, std::min(kSleepInterval, timeout_));
    --shared().sleepers;
    if (all_have_arrived()) return;

    std::vector<int> late;
    std::uint32_t heartbeats = 0;
    for (int rank = 0; rank < ranks(); ++rank) {
      // The barrier is read last, because the rank may have passed it and then ended normally.
      if (rank != rank_ && !segment_->is_present(rank) && !all_have_arrived()) {
        throw PeerError(
            "rank {} has ended, but this rank still waits for it in {}. Every rank must make the "
            "same collective calls, so look for an early return or a loop of another length.",
            world_rank(rank), call);
      }
      if (slot(rank).round == round_) continue;
      late.push_back(world_rank(rank));
      heartbeats += slot(rank).heartbeats;
    }
    if (std::exchange(heartbeats_seen, heartbeats) != heartbeats) {
      deadline = Clock::now() + timeout_;
    }
    if (Clock::now() >= deadline && !all_have_arrived()) {
      throw PeerError(
          "timed out after {:g} s waiting for rank {} in {}. If that rank is busy and not stuck, "
          "have it call ctx.heartbeat(), or raise --collective-timeout.",
          std::chrono::duration<double>(timeout_).count(), fmt::join(late, ", "), call);
    }
  }
}

// Under another launcher there is no shared status table, so CollectiveChecker cannot do this.
void ShmExchange::require_same_call() const {
  const Slot::Call& first = slot(0).calls[round_ % 2];
  for (int rank = 1; rank < ranks(); ++rank) {
    if (const Slot::Call& other = slot(rank).calls[round_ % 2]; other != first) {
      throw Error(
          "the ranks are out of step: rank {} is in {} and rank {} is in {}. Every rank must make "
          "the same collective calls in the same order, with tensors of one size and dtype.",
          world_rank(0), first.data(), world_rank(rank), other.data());
    }
  }
}

}  // namespace ddplaunch
