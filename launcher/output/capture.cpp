#include "launcher/output/capture.h"

#include <fcntl.h>
#include <pty.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <array>
#include <boost/asio/post.hpp>
#include <system_error>

namespace ddplaunch {
namespace {

constexpr std::chrono::milliseconds kTick(50);

// If a rank's output goes to a terminal, the rank gets a pseudo-terminal, to keep its colours,
// width and line buffering. Raw mode passes bytes unchanged. Returns {read end, write end}.
std::array<int, 2> open_pipe_or_pty(bool like_terminal, int terminal) {
  std::array<int, 2> ends{};
  termios raw{};
  winsize size{};
  if (like_terminal && tcgetattr(terminal, &raw) == 0 && ioctl(terminal, TIOCGWINSZ, &size) == 0) {
    cfmakeraw(&raw);
    if (openpty(&ends.at(0), &ends.at(1), nullptr, &raw, &size) == 0) return ends;
  }
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw std::system_error(errno, std::generic_category());
  return ends;
}

}  // namespace

Capture::Capture(boost::asio::io_context& io, Output& output, Channel channel, Route route,
                 bool alone)
    : output_(output),
      channel_(channel),
      route_(std::move(route)),
      show_any_line_(alone || output.is_terminal(channel)),
      reader_(io),
      tick_(io),
      filter_([this](std::string_view lines) { copy_matching_lines(lines); }) {
  const auto [ours, theirs] =
      open_pipe_or_pty(route_.to_console && !route_.file && output.is_terminal(channel),
                       channel == kStdout ? STDOUT_FILENO : STDERR_FILENO);
  ranks_end_ = FileDescriptor(theirs);
  reader_.assign(ours);
  reader_.non_blocking(true);
  if (route_.to_console) console_lines_.emplace(output.screen(channel), route_.prefix);
  if (route_.file) file_ = output.open(*route_.file);
  if (!route_.filters.empty()) {
    filtered_file_ = output.open(route_.filtered_file);
    filtered_lines_.emplace(filter_, "");
  }
}

FileDescriptor Capture::start() {
  pump();
  return std::move(ranks_end_);
}

void Capture::pump() {
  if (!reader_.is_open()) return;
  const auto again = [self = shared_from_this()] { self->pump(); };
  blocked_ =
      (console_lines_ && output_.is_console_full(channel_)) || (file_ && output_.are_files_full());
  if (blocked_) {
    output_.when_room(again);
  } else if (read_once()) {
    post(reader_.get_executor(), again);  // Lets other streams and the supervisor run first.
  } else if (reader_.is_open()) {
    reader_.async_wait(boost::asio::posix::stream_descriptor::wait_read,
                       [again](const boost::system::error_code& /*closed*/) { again(); });
  }
}

// False if there is nothing to read for now.
bool Capture::read_once() {
  static std::array<char, std::size_t{64} << 10U> buffer;
  boost::system::error_code error;
  std::string_view bytes(buffer.data(), reader_.read_some(boost::asio::buffer(buffer), error));
  if (error == boost::asio::error::would_block) return false;
  if (error) {
    reader_.close();
    console_lines_.reset();
    filtered_lines_.reset();
    return false;
  }
  if (const auto found = hidden_.empty() ? std::string_view::npos : bytes.find(hidden_);
      found != std::string_view::npos) {
    pass_on(bytes.substr(0, bytes.rfind('\n', found) + 1));
    bytes.remove_prefix(std::min(bytes.find('\n', found), bytes.size() - 1) + 1);
  }
  pass_on(bytes);
  return true;
}

void Capture::pass_on(std::string_view bytes) {
  output_.write(file_, bytes);
  if (channel_ == kStderr) tail_.append(bytes);
  if (filtered_lines_) filtered_lines_->feed(bytes);
  if (console_lines_) console_lines_->feed(bytes);
  arm_tick();
}

void Capture::drain() {
  // One read empties a pipe, but a terminal delivers its buffer in small parts. A child of the rank
  // may still be writing, so the number of reads needs a limit.
  const int reads = route_.to_console && output_.is_terminal(channel_) ? 64 : 16;
  for (int done = 0; done < reads && reader_.is_open() && read_once();) ++done;
}

void Capture::finish() {
  drain();
  reader_.close();
  console_lines_.reset();
  filtered_lines_.reset();
}

void Capture::copy_matching_lines(std::string_view lines) {
  while (!lines.empty()) {
    const std::string_view line = lines.substr(0, lines.find('\n'));
    lines.remove_prefix(std::min(line.size() + 1, lines.size()));
    const auto is_in_line = [&](const std::string& filter) {
      return line.find(filter) != std::string_view::npos;
    };
    if (std::ranges::any_of(route_.filters, is_in_line)) {
      output_.write(filtered_file_, route_.prefix + std::string(line) + '\n');
    }
  }
}

void Capture::arm_tick() {
  if (ticking_ || !console_lines_ || !console_lines_->has_unshown(show_any_line_)) return;
  ticking_ = true;
  tick_.expires_after(kTick);
  tick_.async_wait([self = shared_from_this()](const boost::system::error_code& /*never*/) {
    self->ticking_ = false;
    // While reading is blocked, the rest of the line may be waiting in the pipe.
    if (!self->console_lines_ || self->blocked_) return;
    self->console_lines_->tick(self->show_any_line_);
    self->arm_tick();
  });
}

}  // namespace ddplaunch
