#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/file_descriptor.h"

namespace ddplaunch {

struct OutputFile {
  FileDescriptor descriptor;
  std::string name;
  bool failed = false;  // Only for the writer's thread, which then drops all that follows.
};

// Writes on a thread of its own, so that a slow reader or disk never holds up the supervisor.
class Writer {
 public:
  // Beyond this, is_full() asks callers to stop.
  static constexpr std::size_t kCapacityBytes = std::size_t{1} << 20U;

  struct WriteError {
    std::string file;
    int error_number;
  };

  // Adds to the eventfd `bell` when there is a fault, and as asked below.
  explicit Writer(std::shared_ptr<const FileDescriptor> wakeup);
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  // Does not wait for a write that is stuck.
  ~Writer();

  void write(const std::shared_ptr<OutputFile>& file, std::string_view bytes);

  // If either gives the answer that makes a caller wait, the bell rings when that may have changed.
  bool is_full();
  bool is_done();

  std::vector<WriteError> take_errors();

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
};

}  // namespace ddplaunch
