#include "launcher/daemon/progress_display.h"

#include <sys/ioctl.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "launcher/report/job_text.h"

namespace ddplaunch {
namespace {

constexpr std::chrono::milliseconds kFrameInterval(200);
// The pause between plain lines doubles each time, from the first value up to the second.
constexpr std::chrono::seconds kFirstPause(5);
constexpr std::chrono::seconds kLongestPause(60);

// If stdout is piped to a program such as tee, that program's output would garble the live line.
bool can_draw_live(const Output& output, const Variables& environment) {
  struct stat out{};
  const bool is_piped =
      fstat(STDOUT_FILENO, &out) == 0 && (S_ISFIFO(out.st_mode) || S_ISSOCK(out.st_mode));
  return output.is_terminal(kStderr) && !is_piped && !find_variable(environment, "CI") &&
         find_variable(environment, "TERM") != "dumb";
}

// After & or Ctrl-Z, the live line would overwrite the shell's prompt. The daemon has its own
// session and cannot ask the terminal, so it reads /proc for its parent, the front process.
bool is_front_in_background() {
  std::string text;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", getppid())), text);
  std::istringstream fields(text.substr(text.rfind(')') + 1));
  std::string unused;
  pid_t group = 0;
  pid_t foreground = 0;
  fields >> unused >> unused >> group >> unused >> unused >> foreground;
  return foreground > 0 && foreground != group;
}

}  // namespace

ProgressDisplay::ProgressDisplay(boost::asio::io_context& io, Output& output, const JobSpec& job)
    : output_(output),
      is_wanted_(job.program.is_trainer && !job.line.check &&
                 job.line.logs.progress != ProgressMode::kOff),
      is_live_(job.line.logs.progress == ProgressMode::kAuto &&
               can_draw_live(output, job.environment)),
      has_colour_(!find_variable(job.environment, "NO_COLOR")),
      timer_(io) {}

void ProgressDisplay::start(const proto::StatusTable& status_table, bool is_first_node) {
  if (!is_wanted_) return;
  status_table_ = status_table;
  progress_ = {};
  metrics_.clear();
  if (is_live_) {
    draw();
  } else if (is_first_node) {
    print_after(kFirstPause);
  }
}

void ProgressDisplay::stop(bool leave_line) {
  timer_.cancel();
  if (!line_.empty()) update();
  output_.set_footer("");
  if (leave_line && !line_.empty()) output_.print(line_);
  line_.clear();
}

void ProgressDisplay::update() {
  if (!status_table_) return;
  progress_ = status_table_->training_progress(0).value_or(progress_);
  metrics_ = status_table_->metrics(0).value_or(metrics_);
  Terminal terminal{.has_colour = has_colour_};
  if (winsize size{}; ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0) {
    terminal.columns = size.ws_col;
  }
  const bool is_displayed = is_live_ && !is_front_in_background();
  status_table_->set_displayed(0, is_displayed);
  if (!is_displayed) output_.abandon_footer();
  line_ = is_displayed && progress_.step > 0 ? live_progress(progress_, metrics_, terminal) : "";
}

void ProgressDisplay::draw() {
  update();
  if (!output_.is_console_full(kStderr)) output_.set_footer(line_);
  timer_.start(kFrameInterval, [this] { draw(); });
}

void ProgressDisplay::print_after(std::chrono::seconds pause) {
  timer_.start(pause, [this, pause] {
    const std::int64_t printed = progress_.step;
    update();
    if (progress_.step != printed) output_.print_notice(plain_progress(progress_));
    print_after(std::min(2 * pause, kLongestPause));
  });
}

}  // namespace ddplaunch
