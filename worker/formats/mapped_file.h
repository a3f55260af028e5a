#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <memory>

#include "common/files.h"

namespace ddplaunch {

// A file that is not empty, mapped for reading at random places. It holds no file descriptor.
class MappedFile {
 public:
  explicit MappedFile(const DiskFile& file) : memory_(nullptr, Unmap{file.size()}) {
    void* start = mmap(nullptr, file.size(), PROT_READ, MAP_SHARED, file.descriptor(), 0);
    if (start == MAP_FAILED) {
      throw Error(kExitUsage,
                  "it cannot be memory-mapped ({}). Use a file system that can map files, and "
                  "fewer files than the sysctl vm.max_map_count",
                  errno_text());
    }
    // Otherwise the kernel would read a hundred kilobytes or more around each sample.
    madvise(start, file.size(), MADV_RANDOM);
    memory_.reset(static_cast<char*>(start));
  }

  const char* data() const { return memory_.get(); }

  // Starts to read these bytes from the disk. `end` may lie past the file's end.
  void will_need(std::uint64_t first, std::uint64_t end) const {
    first -= first % static_cast<std::uint64_t>(getpagesize());
    madvise(memory_.get() + first, std::min(end, memory_.get_deleter().bytes) - first,
            MADV_WILLNEED);
  }

 private:
  struct Unmap {
    void operator()(char* start) const { munmap(start, bytes); }
    std::uint64_t bytes;
  };

  std::unique_ptr<char, Unmap> memory_;
};

}  // namespace ddplaunch
