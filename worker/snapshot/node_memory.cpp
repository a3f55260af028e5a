#include "worker/snapshot/node_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <utility>

#include "common/error.h"
#include "common/units.h"

namespace ddplaunch {
namespace {

constexpr std::uint64_t kPlaceBytes = NodeMemory::kFirstPlace;
// A place has a header, and then the part. No system has larger pages than this.
constexpr std::uint64_t kPartOffset = std::uint64_t{1} << 16U;
constexpr std::uint64_t kPlacesPerSide = 5;  // Three parts, and the copies of two.
constexpr std::uint64_t kPlacesPerRank = 2 * kPlacesPerSide;
// A node's ranks allocate at the same time, so each looks at the free memory after this much.
constexpr std::size_t kAllocationBytes = std::size_t{16} << 20U;

Error no_memory_for(std::size_t bytes, std::string_view reason) {
  return Error("{} more cannot be taken: {}", format_bytes(static_cast<std::int64_t>(bytes)),
               reason);
}

}  // namespace

std::uint64_t NodeMemory::header_of(const SnapshotPart& part) {
  const std::uint64_t index = static_cast<std::uint64_t>(part.local_rank) * kPlacesPerRank +
                              static_cast<std::uint64_t>(part.facts.side) * kPlacesPerSide +
                              part.kind + (part.is_copy ? 2U : 0U);
  return kFirstPlace + index * kPlaceBytes;
}

std::uint64_t NodeMemory::start_of(const SnapshotPart& part) {
  return header_of(part) + kPartOffset;
}

std::vector<SnapshotPart> NodeMemory::list() const {
  std::vector<SnapshotPart> parts;
  for (std::uint64_t place = kFirstPlace;; place += kPlaceBytes) {
    SnapshotPart part;
    // The file ends after the last place that has ever been used.
    if (pread(file_.get(), &part, sizeof part, static_cast<off_t>(place)) != sizeof part) break;
    if (part.is_whole) parts.push_back(part);
  }
  return parts;
}

void NodeMemory::read(std::uint64_t offset, std::span<char> into) const {
  while (!into.empty()) {
    const ssize_t bytes = pread(file_.get(), into.data(), into.size(), static_cast<off_t>(offset));
    if (bytes <= 0) throw Error("cannot read a snapshot in this node's memory: {}.", errno_text());
    offset += static_cast<std::size_t>(bytes);
    into = into.subspan(static_cast<std::size_t>(bytes));
  }
}

void NodeMemory::write_header(SnapshotPart part, bool is_whole) const {
  part.is_whole = is_whole;
  if (pwrite(file_.get(), &part, sizeof part, static_cast<off_t>(header_of(part))) != sizeof part) {
    throw no_memory_for(sizeof part, errno_text());
  }
}

std::span<char> NodeMemory::begin(const SnapshotPart& part, const Pin& pin) {
  rlimit file_size{};
  getrlimit(RLIMIT_FSIZE, &file_size);
  if (file_size.rlim_cur != RLIM_INFINITY) throw Error("ulimit -f limits the size of files");
  write_header(part, /*is_whole=*/false);
  const std::uint64_t start = start_of(part);
  Mapping& mapping = mappings_[start];
  if (mapping.bytes < part.bytes) {
    const auto began = std::chrono::steady_clock::now();
    mapping.pinning.reset();
    // The header of a file varies a little in length, which must not cause a new mapping.
    mapping = map(start, (part.bytes / kPartOffset + 2) * kPartOffset, pin);
    time_of_growth_ += std::chrono::steady_clock::now() - began;
  }
  if (!mapping.pinning &&
      mprotect(mapping.memory.get(), mapping.bytes, PROT_READ | PROT_WRITE) != 0) {
    throw no_memory_for(mapping.bytes, errno_text());
  }
  return {mapping.memory.get(), part.bytes};
}

// A snapshot has no checksum, so a trainer with a wild pointer must not be able to write to it.
void NodeMemory::finish(const SnapshotPart& part) {
  const Mapping& mapping = mappings_.at(start_of(part));
  if (!mapping.pinning) mprotect(mapping.memory.get(), mapping.bytes, PROT_NONE);
  write_header(part, /*is_whole=*/true);
}

// Without this, a write to a page that the system cannot give would kill the process.
void NodeMemory::allocate(std::uint64_t start, std::size_t bytes) const {
  // An earlier attempt may have left pages here.
  const off_t hole = lseek(file_.get(), static_cast<off_t>(start), SEEK_HOLE);
  std::size_t done = hole < 0 ? 0 : static_cast<std::size_t>(hole) - start;
  while (done < bytes) {
    const std::size_t more = std::min(kAllocationBytes, bytes - done);
    if (std::cmp_less(spare_(), more)) throw no_memory_for(bytes - done, "memory is short");
    if (fallocate(file_.get(), 0, static_cast<off_t>(start + done), static_cast<off_t>(more)) ==
        0) {
      done += more;
    } else if (errno != EINTR) {
      throw no_memory_for(bytes - done, errno_text());
    }
  }
}

NodeMemory::Mapping NodeMemory::map(std::uint64_t start, std::size_t bytes, const Pin& pin) const {
  if (bytes > kPlaceBytes - kPartOffset) throw no_memory_for(bytes, "a part must be under 1 TiB");
  allocate(start, bytes);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE,
                      file_.get(), static_cast<off_t>(start));
  if (memory == MAP_FAILED) throw no_memory_for(bytes, errno_text());
  madvise(memory, bytes, MADV_DONTFORK);
  madvise(memory, bytes, MADV_DONTDUMP);
  Mapping mapping{{static_cast<char*>(memory), [bytes](char* mapped) { munmap(mapped, bytes); }},
                  bytes};
  if (pin) mapping.pinning = pin({mapping.memory.get(), bytes});
  return mapping;
}

void NodeMemory::free_all() const {
  // The file cannot be larger than the key if its size is limited.
  if (lseek(file_.get(), 0, SEEK_END) > off_t{kFirstPlace} &&
      ftruncate(file_.get(), kPartOffset) != 0) {
    throw Error("cannot free the memory of snapshots: {}.", errno_text());
  }
}

}  // namespace ddplaunch
