#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/file_descriptor.h"

namespace ddplaunch {

// Zeroed memory that the ranks of one host share. It has no name in any file system, so it is freed
// when its last user ends, and a container's small /dev/shm does not limit it.
class ShmSegment {
 public:
  // Both throw Error if the system refuses. `rank` then counts as present until destruction.
  static ShmSegment create(std::size_t bytes, int rank);
  static ShmSegment open(const std::string& address, std::size_t bytes, int rank);

  // What other processes pass to open(), while this object lives.
  std::string address() const;

  std::byte* data() const { return mapping_.get(); }

  // Whether another rank still has the segment open. The answer is right even after a SIGKILL.
  bool is_present(int rank) const;

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* data) const;
  };

  ShmSegment(FileDescriptor file, std::string name, std::size_t bytes, int rank);

  FileDescriptor file_;
  std::string name_;
  std::unique_ptr<std::byte, Unmap> mapping_;
};

// Passes chunks of data between the ranks of one node. In each round every rank fills its outbox,
// waits at a barrier, and reads the other ranks' data. Each rank alternates between two buffers. A
// fast rank can thus fill one while a slow rank still reads the other, and one barrier is enough.
class ShmExchange {
 public:
  // Small enough that the buffers in use stay in a core's cache.
  static constexpr std::size_t kBufferBytes = std::size_t{128} << 10U;

  static std::size_t segment_bytes(int ranks);

  // Errors name the ranks by `world_ranks`. With `spin`, a waiting rank polls for a moment before
  // it sleeps, which needs a core for each rank.
  ShmExchange(std::shared_ptr<const ShmSegment> segment, int rank, std::vector<int> world_ranks,
              bool spin, std::chrono::milliseconds timeout);

  int rank() const { return rank_; }
  int ranks() const { return static_cast<int>(world_ranks_.size()); }
  std::byte* outbox() const { return buffer(rank_, round_ + 1); }
  // Ends the round. Throws if a rank is in another `call`, has ended, or has neither arrived nor
  // sent a heartbeat within the timeout. After that, every later call throws too.
  void barrier(std::string_view call);
  // What `rank` put into its outbox before the last barrier. It is valid until the next barrier.
  std::byte* inbox(int rank) const { return buffer(rank, round_); }

  // Restarts the timeout of the ranks that wait for this one.
  void heartbeat();

 private:
  struct Barrier;
  struct Slot;

  Barrier& shared() const;
  Slot& slot(int rank) const;
  std::byte* buffer(int rank, std::uint32_t round) const;
  int world_rank(int rank) const { return world_ranks_[static_cast<std::size_t>(rank)]; }
  bool all_have_arrived() const;
  void spin() const;
  void sleep(std::string_view call) const;
  void require_same_call() const;

  std::shared_ptr<const ShmSegment> segment_;
  int rank_;
  std::vector<int> world_ranks_;
  bool spins_;
  std::chrono::milliseconds timeout_;
  std::uint32_t round_ = 0;  // It wraps around, as the counters in shared memory do.
  std::exception_ptr failure_;
};

}  // namespace ddplaunch
