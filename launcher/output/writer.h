#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/file_descriptor.h"
#include "common/record_buffer.h"

namespace ddplaunch {

struct OutputFile {
  FileDescriptor descriptor;
  std::string name;
  bool failed = false;  // Only the writer's thread uses this. It then drops later writes.
  std::optional<RecordBuffer> unwritten_records{};  // If set, writes go on after a failure.
};

// Writes on its own thread, so that a slow reader or disk never blocks the supervisor.
class Writer {
 public:
  // Beyond this, is_full() asks callers to stop.
  static constexpr std::size_t kCapacityBytes = std::size_t{1} << 20U;

  struct WriteError {
    std::string file;
    int error_number;
  };

  // Signals the eventfd `wakeup` after a write error, and for is_full() and is_done().
  explicit Writer(std::shared_ptr<const FileDescriptor> wakeup);
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  // Does not wait for a write that is stuck.
  ~Writer();

  void write(const std::shared_ptr<OutputFile>& file, std::string_view bytes);

  // After is_full() is true or is_done() is false, `wakeup` is signalled when that may change.
  bool is_full();
  bool is_done();

  std::vector<WriteError> take_errors();

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
};

}  // namespace ddplaunch
