#include "launcher/output/output.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/stat.h>

#include <thread>
#include <utility>

#include "common/error.h"

namespace ddplaunch {
namespace {

// Two threads that write to one pipe or terminal would mix their lines.
bool stdout_is_stderr() {
  struct stat out{};
  struct stat err{};
  return fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 &&
         out.st_dev == err.st_dev && out.st_ino == err.st_ino;
}

// Some terminals wrap the footer when their window shrinks. The cursor therefore stays at the start
// of the footer, and everything after the cursor is erased.
constexpr const char* kEraseFooter = "\r\x1b[J";
std::string unwrapped(const std::string& line) { return "\x1b[?7l" + line + "\x1b[?7h\r"; }

int duplicate(int descriptor) { return fcntl(descriptor, F_DUPFD_CLOEXEC, 0); }

}  // namespace

Output::Console::Console(Output& output, int descriptor, const char* name)
    : file(std::make_shared<OutputFile>(FileDescriptor(duplicate(descriptor)), name)),
      is_terminal(isatty(descriptor) != 0),
      writer(output.wakeup_),
      screen([this, &output](std::string_view text) {
        write(text);
        output.history_.append(text);
        output.listeners_.on_new_text();
      }) {}

void Output::Console::write(std::string_view text) {
  const bool was_in_mid_line = std::exchange(is_in_mid_line, !text.ends_with('\n'));
  if (footer.empty()) {
    writer.write(file, text);
    return;
  }
  writer.write(file, fmt::format("{}{}{}", was_in_mid_line ? "" : kEraseFooter, text,
                                 is_in_mid_line ? "" : unwrapped(footer)));
}

void Output::Console::set_footer(const std::string& line) {
  if (std::exchange(footer, line) == line || is_in_mid_line) return;
  writer.write(file, kEraseFooter + (line.empty() ? line : unwrapped(line)));
}

Output::Output(boost::asio::io_context& io, Listeners listeners)
    : listeners_(std::move(listeners)),
      wakeup_(std::make_shared<FileDescriptor>(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))),
      wakeup_reader_(io, duplicate(wakeup_->get())),
      files_(wakeup_) {
  consoles_[kStdout] = std::make_shared<Console>(*this, STDOUT_FILENO, "stdout");
  consoles_[kStderr] = stdout_is_stderr()
                           ? consoles_[kStdout]
                           : std::make_shared<Console>(*this, STDERR_FILENO, "stderr");
  await_wakeup();
}

void Output::print(std::string_view lines) {
  screen(kStderr).put(this, fmt::format("{}\n", lines));
}
void Output::print_notice(std::string_view text) { print(fmt::format("ddplaunch: {}", text)); }

std::shared_ptr<OutputFile> Output::open(const std::filesystem::path& path) {
  FileDescriptor file(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (file) return std::make_shared<OutputFile>(std::move(file), path.string());
  warn_of_file(path.string(), errno);
  return nullptr;
}

void Output::write(const std::shared_ptr<OutputFile>& file, std::string_view bytes) {
  if (file) files_.write(file, bytes);
}

bool Output::is_written() {
  return files_.is_done() && consoles_[kStdout]->writer.is_done() &&
         consoles_[kStderr]->writer.is_done();
}

void Output::when_written(std::function<void()> done) {
  report_write_errors();
  if (is_written()) {
    done();
  } else {
    when_room([this, done = std::move(done)] { when_written(done); });
  }
}

void Output::await_wakeup() {
  wakeup_reader_.async_wait(boost::asio::posix::stream_descriptor::wait_read,
                            [this](const boost::system::error_code& error) {
                              if (error) return;
                              eventfd_t wakeups = 0;
                              eventfd_read(wakeup_->get(), &wakeups);
                              await_wakeup();
                              report_write_errors();
                              for (const auto& retry : std::exchange(waiting_, {})) retry();
                            });
}

void Output::report_write_errors() {
  for (const auto& [name, error_number] : files_.take_errors()) warn_of_file(name, error_number);
  for (const auto& console : consoles_) {
    for (const auto& [name, error_number] : console->writer.take_errors()) {
      if (error_number == EPIPE) {
        listeners_.on_closed_pipe();
      } else {
        print_notice(fmt::format("warning: cannot write to {}: {}. The job goes on without it.",
                                 name, std::generic_category().message(error_number)));
      }
    }
  }
}

void Output::warn_of_file(const std::string& name, int error_number) {
  if (std::exchange(warned_of_files_, true)) return;  // A full disk fails every rank's files.
  print_notice(
      fmt::format("warning: cannot write to {}: {}. The job goes on, and this log and others may "
                  "lack their end.",
                  name, std::generic_category().message(error_number)));
}

}  // namespace ddplaunch
