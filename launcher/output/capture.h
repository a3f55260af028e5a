#pragma once

#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/steady_timer.hpp>
#include <memory>
#include <optional>

#include "launcher/output/log_layout.h"
#include "launcher/output/output.h"

namespace ddplaunch {

// Copies one output stream of one rank to its Route. While a destination is full, it stops reading.
// The rank then blocks, as it would on any full pipe.
class Capture : public std::enable_shared_from_this<Capture> {
 public:
  // `alone` means that no other rank can interrupt a line. Throws std::system_error.
  Capture(boost::asio::io_context& io, Output& output, Channel channel, Route route, bool alone);

  // Returns the end for the rank to write to.
  FileDescriptor start();
  // Drops a line with this text, if the rank writes the line in one call.
  void hide_line(std::string_view text) { hidden_ = text; }
  // Reads all that the rank has written so far, even if a destination is full.
  void drain();
  // Drains the stream, and then closes it.
  void finish();

  bool is_blocked() const { return blocked_; }
  // The stream's last few kilobytes.
  std::string tail() const { return tail_.since(0); }

 private:
  void pump();
  bool read_once();
  void pass_on(std::string_view bytes);
  void copy_matching_lines(std::string_view lines);
  void arm_tick();

  Output& output_;
  Channel channel_;
  Route route_;
  std::string hidden_;
  bool show_any_line_;
  boost::asio::posix::stream_descriptor reader_;
  FileDescriptor ranks_end_;
  boost::asio::steady_timer tick_;
  bool ticking_ = false;
  bool blocked_ = false;
  History tail_{std::size_t{16} << 10U};
  std::shared_ptr<OutputFile> file_;
  std::shared_ptr<OutputFile> filtered_file_;
  Screen filter_;
  std::optional<LineStream> console_lines_;
  std::optional<LineStream> filtered_lines_;
};

}  // namespace ddplaunch
