#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace ddplaunch {

// The last `capacity` bytes of a stream.
class History {
 public:
  explicit History(std::size_t capacity) : capacity_(capacity) {}

  // Positions count from the start of the stream.
  std::uint64_t begin() const { return end_ - bytes_.size(); }
  std::uint64_t end() const { return end_; }

  void append(std::string_view bytes) {
    while (!bytes.empty()) {
      const std::size_t at = end_ % capacity_;
      const std::string_view part = bytes.substr(0, capacity_ - at);
      bytes_.replace(at, part.size(), part);
      end_ += part.size();
      bytes.remove_prefix(part.size());
    }
  }

  // The bytes from `position` on that are still kept. If some are lost, starts at a whole line.
  std::string since(std::uint64_t position) const {
    const std::uint64_t first = std::max(position, begin());
    std::string text = bytes_.substr(first % capacity_, end_ - first);
    text.append(bytes_, 0, end_ - first - text.size());
    if (const auto line_end = text.find('\n'); position < first && line_end < text.size() - 1) {
      text.erase(0, line_end + 1);
    }
    return text;
  }

 private:
  std::size_t capacity_;
  std::string bytes_;
  std::uint64_t end_ = 0;
};

}  // namespace ddplaunch
