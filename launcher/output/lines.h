#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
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

// A file or terminal that several streams write to.
class Screen {
 public:
  using Write = std::function<void(std::string_view)>;

  explicit Screen(Write write) : write_(std::move(write)) {}

  // Whether the last line is `writer`'s, and unfinished.
  bool is_open_for(const void* writer) const { return open_for_ == writer; }
  // Writes `text`, after ending any line that another writer has left unfinished.
  void put(const void* writer, std::string_view text);
  // Call when `writer` is destroyed, since a new writer may get the same address.
  void forget(const void* writer);

 private:
  Write write_;
  const void* open_for_ = nullptr;
};

// One stream's bytes, put on a screen as whole lines.
class LineStream {
 public:
  // A longer line is passed on in parts.
  static constexpr std::size_t kMaxLineBytes = std::size_t{1} << 20U;

  LineStream(Screen& screen, std::string prefix) : screen_(screen), prefix_(std::move(prefix)) {}
  LineStream(const LineStream&) = delete;
  LineStream& operator=(const LineStream&) = delete;
  // Passes on a last line that has no newline.
  ~LineStream();

  void feed(std::string_view bytes);

  // Whether tick() has anything to show. Only a progress bar counts, unless `any_line`.
  bool has_unshown(bool any_line) const;
  // Shows an unfinished line that was already there at the last tick. If another stream then
  // interrupts the line, the whole line is shown again later.
  void tick(bool any_line);

 private:
  void show(std::string_view from_line_start);

  Screen& screen_;
  std::string prefix_;
  std::string unfinished_;
  std::size_t shown_ = 0;  // How many bytes of `unfinished_` are on the screen.
  bool is_bar_ = false;
  bool seen_by_tick_ = false;
};

}  // namespace ddplaunch
