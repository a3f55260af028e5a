#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>

#include "common/error.h"
#include "common/units.h"

namespace ddplaunch {

// Memory to use over and over. It is not malloc's, which a worker tells never to give any back.
class HostBuffer {
 public:
  // What it held is lost if it has to grow.
  char* at_least(std::size_t bytes) {
    if (memory_ && bytes <= bytes_) return memory_.get();
    memory_.reset();
    bytes_ = bytes + 1;
    void* start = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) {
      throw Error("cannot get {} of host memory to copy tensors through: {}. Give the job more.",
                  format_bytes(static_cast<std::int64_t>(bytes)), errno_text());
    }
    madvise(start, bytes_, MADV_HUGEPAGE);  // A first copy is mostly page faults.
    memory_ = {static_cast<char*>(start), [size = bytes_](char* mapped) { munmap(mapped, size); }};
    return memory_.get();
  }

 private:
  std::shared_ptr<char> memory_;
  std::size_t bytes_ = 0;
};

}  // namespace ddplaunch
