#pragma once

#include <sys/mman.h>

#include <cstddef>

#include "common/error.h"
#include "common/units.h"

namespace ddplaunch {

// Reusable memory. It does not come from malloc, because a worker's malloc never returns memory.
class HostBuffer {
 public:
  HostBuffer() = default;
  HostBuffer(const HostBuffer&) = delete;
  HostBuffer& operator=(const HostBuffer&) = delete;
  ~HostBuffer() {
    if (memory_ != nullptr) munmap(memory_, bytes_);
  }

  // The memory may move if it has to grow.
  char* at_least(std::size_t bytes) {
    if (bytes < bytes_) return memory_;
    const std::size_t size = bytes + 1;  // The kernel cannot map 0 bytes.
    void* start = memory_ != nullptr ? mremap(memory_, bytes_, size, MREMAP_MAYMOVE)
                                     : mmap(nullptr, size, PROT_READ | PROT_WRITE,
                                            MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) {
      throw Error("cannot get {} of host memory to copy tensors through: {}. Give the job more.",
                  format_bytes(static_cast<std::int64_t>(bytes)), errno_text());
    }
    madvise(start, size, MADV_HUGEPAGE);  // A first copy is mostly page faults.
    bytes_ = size;
    return memory_ = static_cast<char*>(start);
  }

 private:
  char* memory_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace ddplaunch
