#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <string_view>

namespace ddplaunch {

// Appends records, such as lines, to a log that must never end in half a record. While the disk is
// full, the records wait here.
class RecordBuffer {
 public:
  // Records that come after this many bytes are waiting are lost.
  static constexpr std::size_t kCapacityBytes = std::size_t{16} << 20U;

  void add(std::string_view records) {
    if (waiting_.size() < kCapacityBytes) waiting_ += records;
  }

  // Writes all records or none to a file that was opened with O_APPEND. Returns 0, or the error.
  int write_to(int fd) {
    for (std::size_t done = 0; done < waiting_.size();) {
      const ssize_t written = write(fd, waiting_.data() + done, waiting_.size() - done);
      if (written >= 0) {
        done += static_cast<std::size_t>(written);
      } else if (const int error = errno; error != EINTR) {
        if (!take_back(fd, done)) waiting_.erase(0, done);
        return error;
      }
    }
    waiting_.clear();
    return 0;
  }

 private:
  static bool take_back(int fd, std::size_t bytes) {
    struct stat file{};
    return fstat(fd, &file) == 0 && ftruncate(fd, file.st_size - static_cast<off_t>(bytes)) == 0;
  }

  std::string waiting_;
};

}  // namespace ddplaunch
