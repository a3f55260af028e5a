#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "common/file_descriptor.h"
#include "worker/snapshot/parts.h"

namespace ddplaunch {

// The parts of snapshots that this node holds, in the launcher's memory. Each part has a fixed
// place in that sparse file, so the ranks need no lock. One thread at a time may use an object.
class NodeMemory {
 public:
  // The bytes that can still be taken.
  using Spare = std::function<std::int64_t()>;
  // Makes memory ready for copies from a device, for as long as the result lives. That may be null.
  using Pin = std::function<std::shared_ptr<void>(std::span<char>)>;

  // Parts start here. The job's key comes before it.
  static constexpr std::uint64_t kFirstPlace = std::uint64_t{1} << 40U;
  // Where a part's SnapshotPart and its bytes are in the file.
  static std::uint64_t header_of(const SnapshotPart& part);
  static std::uint64_t start_of(const SnapshotPart& part);

  NodeMemory(const FileDescriptor& file, Spare spare) : file_(file), spare_(std::move(spare)) {}

  // The whole ones.
  std::vector<SnapshotPart> list() const;
  void read(std::uint64_t offset, std::span<char> into) const;

  // Discards what is in the part's place, and returns the memory for its bytes. Throws Error if
  // memory is short.
  std::span<char> begin(const SnapshotPart& part, const Pin& pin = {});
  bool is_pinned(const SnapshotPart& part) const {
    return mappings_.at(start_of(part)).pinning != nullptr;
  }
  void finish(const SnapshotPart& part);
  // The time that begin() has spent on new memory since the last call. It does not recur.
  std::chrono::nanoseconds take_time_of_growth() { return std::exchange(time_of_growth_, {}); }

  void unmap() { mappings_.clear(); }
  // Frees the parts of all this node's ranks. None of them may have any mapped.
  void free_all() const;

 private:
  struct Mapping {
    std::shared_ptr<char> memory;
    std::size_t bytes = 0;
    std::shared_ptr<void> pinning{};  // Last, because it ends before the memory does.
  };

  void write_header(SnapshotPart part, bool is_whole) const;
  void allocate(std::uint64_t start, std::size_t bytes) const;
  Mapping map(std::uint64_t start, std::size_t bytes, const Pin& pin) const;

  const FileDescriptor& file_;
  Spare spare_;
  std::map<std::uint64_t, Mapping> mappings_;  // By their start.
  std::chrono::nanoseconds time_of_growth_{};
};

}  // namespace ddplaunch
