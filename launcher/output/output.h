#pragma once

#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <filesystem>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "launcher/output/lines.h"
#include "launcher/output/log_layout.h"
#include "launcher/output/writer.h"

namespace ddplaunch {

// The daemon's stdout, stderr and files. Nothing here blocks.
class Output {
 public:
  struct Listeners {
    std::function<void()> on_closed_pipe;
    std::function<void()> on_new_text;  // In history().
  };

  Output(boost::asio::io_context& io, Listeners listeners);

  Screen& screen(Channel channel) { return consoles_.at(channel)->screen; }
  bool is_terminal(Channel channel) const { return consoles_.at(channel)->is_terminal; }
  // The console's latest text.
  const History& history() const { return history_; }

  // Write the launcher's own messages to stderr. print_notice() adds the prefix "ddplaunch: ".
  void print(std::string_view lines);
  void print_notice(std::string_view text);

  // Keeps `line` at the bottom of stderr's terminal, outside the history. An empty line removes it.
  void set_footer(const std::string& line) { consoles_[kStderr]->set_footer(line); }
  // Forgets the footer without erasing it, because another program now uses the terminal.
  void abandon_footer() { consoles_[kStderr]->footer.clear(); }

  // Opens a file for appending. On failure, warns and returns null.
  std::shared_ptr<OutputFile> open(const std::filesystem::path& path);
  void write(const std::shared_ptr<OutputFile>& file, std::string_view bytes);

  bool is_console_full(Channel channel) { return consoles_.at(channel)->writer.is_full(); }
  bool are_files_full() { return files_.is_full(); }
  // Calls `retry` when a full console or the files may have room again.
  void when_room(std::function<void()> retry) { waiting_.push_back(std::move(retry)); }
  void when_written(std::function<void()> done);

 private:
  struct Console {
    Console(Output& output, int descriptor, const char* name);

    void write(std::string_view text);
    void set_footer(const std::string& line);

    std::shared_ptr<OutputFile> file;
    bool is_terminal;
    Writer writer;
    Screen screen;
    std::string footer;
    bool is_in_mid_line = false;  // Delays the footer, as during a rank's own bar or prompt.
  };

  bool is_written();
  void await_wakeup();
  void report_write_errors();
  void warn_of_file(const std::string& name, int error_number);

  Listeners listeners_;
  std::shared_ptr<const FileDescriptor> wakeup_;
  boost::asio::posix::stream_descriptor wakeup_reader_;
  History history_{std::size_t{1} << 20U};
  std::array<std::shared_ptr<Console>, 2> consoles_;  // The same one twice after 2>&1.
  Writer files_;
  bool warned_of_files_ = false;
  std::vector<std::function<void()>> waiting_;
};

}  // namespace ddplaunch
