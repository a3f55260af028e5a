#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

namespace ddplaunch {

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
