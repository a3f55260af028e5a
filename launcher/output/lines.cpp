#include "launcher/output/lines.h"

#include <utility>

namespace ddplaunch {
namespace {

// Adds the prefix after a carriage return too, or a progress bar would overwrite it.
std::string with_prefix(std::string_view text, const std::string& prefix, bool at_line_start) {
  std::string result;
  for (const char byte : text) {
    if (at_line_start && byte != '\r' && (byte != '\n' || !result.ends_with('\r'))) {
      result += prefix;
    }
    result += byte;
    at_line_start = byte == '\n' || byte == '\r';
  }
  return result;
}

}  // namespace

void Screen::put(const void* writer, std::string_view text) {
  if (text.empty()) return;
  if (open_for_ != nullptr && open_for_ != writer) write_("\n");
  write_(text);
  open_for_ = text.ends_with('\n') ? nullptr : writer;
}

void Screen::forget(const void* writer) {
  if (open_for_ == writer) open_for_ = this;
}

LineStream::~LineStream() {
  if (shown_ < unfinished_.size()) show(unfinished_);
  screen_.forget(this);
}

void LineStream::show(std::string_view from_line_start) {
  const bool goes_on = screen_.is_open_for(this);
  const std::size_t skipped = goes_on ? shown_ : 0;
  const std::string_view text = from_line_start.substr(skipped);
  if (prefix_.empty()) {
    screen_.put(this, text);
    return;
  }
  const bool after_return =
      skipped > 0 && from_line_start[skipped - 1] == '\r' && !text.starts_with('\n');
  screen_.put(this, with_prefix(text, prefix_, !goes_on || after_return));
}

void LineStream::feed(std::string_view bytes) {
  if (const auto last_end = bytes.rfind('\n'); last_end != std::string_view::npos) {
    const std::string_view lines = bytes.substr(0, last_end + 1);
    show(unfinished_.empty() ? lines : std::string_view(unfinished_.append(lines)));
    bytes.remove_prefix(lines.size());
    unfinished_.clear();
    shown_ = 0;
    is_bar_ = seen_by_tick_ = false;
  }
  unfinished_ += bytes;
  is_bar_ = is_bar_ || bytes.find('\r') != std::string_view::npos;
  if (unfinished_.size() < kMaxLineBytes) return;
  show(std::exchange(unfinished_, {}));
  shown_ = 0;
}

bool LineStream::has_unshown(bool any_line) const {
  return shown_ < unfinished_.size() && (any_line || is_bar_);
}

void LineStream::tick(bool any_line) {
  if (!has_unshown(any_line) || !std::exchange(seen_by_tick_, true)) return;
  show(unfinished_);
  // Only the latest state of a progress bar is worth showing again.
  if (const auto start = unfinished_.rfind('\r'); start != std::string::npos) {
    unfinished_.erase(0, start);
  }
  shown_ = unfinished_.size();
}

}  // namespace ddplaunch
