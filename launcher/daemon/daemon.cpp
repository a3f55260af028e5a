#include "launcher/daemon/daemon.h"

#include <sys/wait.h>

#include <boost/asio/post.hpp>
#include <boost/json/value_from.hpp>
#include <ctime>

#include "common/error.h"
#include "common/units.h"
#include "launcher/daemon/control_server.h"
#include "launcher/daemon/event_log.h"
#include "launcher/daemon/save_requests.h"
#include "launcher/daemon/stack_requests.h"
#include "launcher/daemon/timer.h"
#include "launcher/process/descendants.h"
#include "launcher/process/signal_reader.h"
#include "launcher/report/summary.h"
#include "launcher/supervisor/supervisor.h"

namespace ddplaunch {
namespace {

using std::chrono::milliseconds;

// For what the ranks have left behind, such as a tee or Python's resource tracker, to finish.
constexpr milliseconds kGraceForLeftovers(500);
// A debugger's attach, or a scheduler's suspension of the whole job, passes by sooner.
constexpr milliseconds kStoppedForTooLong(1000);
// For a reader to take the last output of a job that was told to stop.
constexpr milliseconds kLastWrite(1000);

Policy policy_of(const JobSpec& job) {
  const Supervision& asked = job.line.supervision;
  Policy policy{.ranks = job.plan.ranks, .max_restarts = asked.max_restarts};
  if (asked.shutdown_timeout) policy.stop_grace = policy.failure_grace = *asked.shutdown_timeout;
  return policy;
}

// Each rank takes several of our descriptors, and the usual limit is 1024.
Inheritance raise_file_limit(const sigset_t& ranks_mask) {
  Inheritance found{.blocked_signals = ranks_mask};
  getrlimit(RLIMIT_NOFILE, &found.open_files);
  const rlimit raised{found.open_files.rlim_max, found.open_files.rlim_max};
  setrlimit(RLIMIT_NOFILE, &raised);
  return found;
}

class Daemon {
 public:
  Daemon(DaemonSetting setting, FrontLink front)
      : setting_(std::move(setting)),
        job_(setting_.job),
        inheritance_(raise_file_limit(front.ranks_mask)),
        status_(first_status(job_, setting_.layout)),
        supervisor_(policy_of(job_)),
        output_(io_, {.on_closed_pipe = [this] { post(io_, [this] { stop(SIGPIPE); }); },
                      .on_new_text = [this] { control_.on_new_output(); }}),
        control_(io_, std::move(setting_.listener), output_.history(),
                 {.status = [this] { return status(); },
                  .stacks = [this](const auto& answer) { tell_stacks(answer); },
                  .save = [this](const auto& answer) { ask_to_save(answer); },
                  .stop = [this] { stop(SIGTERM); }}),
        signals_(io_, std::move(front),
                 {.on_forwarded = [this](int signal) { on_signal(signal, /*forwarded=*/true); },
                  .on_direct = [this](int signal) { on_signal(signal, /*forwarded=*/false); },
                  .on_children_changed = [this](pid_t first) { reap(first); },
                  .on_front_lost = [this] { stop(SIGKILL); }}),
        events_(output_, setting_.layout.events_file()) {}

  JobRecord run() {
    events_.add("job_started",
                {{"id", job_.id}, {"command", boost::json::value_from(status_.command)}});
    if (setting_.deadline) {
      const auto left = *setting_.deadline - std::chrono::steady_clock::now();
      deadline_.start(std::chrono::ceil<milliseconds>(left), [this] { report_hang(); });
    }
    if (const auto limit = job_.line.supervision.time_limit; limit > milliseconds(0)) {
      time_limit_.start(limit, [this] { stop_at_time_limit(); });
    }
    try {
      start_attempt(0);
      io_.run();
    } catch (const Error&) {
      output_.await_written(kLastWrite);  // It may say why there was to be a restart.
      throw;
    }
    return {.outcome = supervisor_.outcome(), .messages = attempt_->take_messages()};
  }

 private:
  // NOLINTBEGIN(misc-no-recursion): each call comes from the event loop.
  void start_attempt(int number) {
    attempt_ = std::make_shared<Attempt>(
        Attempt::Setting{job_, setting_.layout, inheritance_, io_, output_}, number);
    for (const auto& rank : attempt_->status()) {
      events_.add(
          "rank_started",
          {{"attempt", number}, {"rank", rank.rank}, {"pid", rank.pid}, {"device", rank.device}});
    }
    hang_watch_ = {};
    if (job_.line.supervision.hang_timeout > milliseconds(0)) look_for_hang();
    post(io_, [this] { reap(0); });  // Spawning resets SIGCHLD's action, which drops a pending one.
  }

  // Several deaths may have made one signal, and wait() gives them in the order of birth.
  void reap(pid_t first) {
    int status = 0;
    constexpr int kAnyChange = WNOHANG | WUNTRACED | WCONTINUED;
    const auto attempt = attempt_;
    pid_t pid = first > 0 && waitpid(first, &status, kAnyChange) == first
                    ? first
                    : waitpid(-1, &status, kAnyChange);
    for (; pid > 0; pid = attempt == attempt_ ? waitpid(-1, &status, kAnyChange) : 0) {
      if (const auto rank = attempt_->rank_of(pid)) on_rank_changed(*rank, pid, status);
    }
  }

  void on_rank_changed(int rank, pid_t pid, int wait_status) {
    if (WIFSTOPPED(wait_status) || WIFCONTINUED(wait_status)) {
      attempt_->note_stopped(rank, WIFSTOPPED(wait_status));
      newly_stopped_.insert(pid);
      hang_watch_ = {};
      if (!stop_notice_.is_running()) {
        stop_notice_.start(kStoppedForTooLong, [this] { warn_of_stopped_ranks(); });
      }
      return;
    }
    const RankExited exit = attempt_->note_exit(rank, wait_status);
    events_.add("rank_exited", {{"attempt", attempt_->number()},
                                {"rank", rank},
                                {"code", exit.code},
                                {"signal", exit.signal}});
    handle(exit);
  }

  void warn_of_stopped_ranks() {
    for (const auto& rank : attempt_->status()) {
      if (!newly_stopped_.contains(rank.pid) || rank.state != "stopped") continue;
      events_.add("rank_stopped", {{"attempt", attempt_->number()}, {"rank", rank.rank}});
      output_.say(
          fmt::format("warning: rank {} has been stopped by a signal, and the job waits for it. To "
                      "go on: kill -CONT {}",
                      rank.rank, rank.pid));
    }
    newly_stopped_.clear();
  }

  void on_signal(int signal, bool forwarded) {
    if (signal == SIGKILL || job_.line.supervision.stop_signals.contains(signal)) {
      stop(signal);
    } else if (forwarded) {
      // Whoever signals the daemon itself, as a scheduler does, has signalled the ranks too.
      events_.add("signal", {{"signal", signal}});
      attempt_->notify(signal);
    }
  }

  void stop(int signal) {
    events_.add("stop_requested", {{"signal", signal}});
    // Only a reader that has gone leaves the rest of the output as it would have been.
    if (signal != SIGPIPE) is_impatient_ = true;
    if (status_.exit_code) {
      if (is_impatient_ && !last_write_.is_running()) {
        last_write_.start(kLastWrite, [this] { close(); });
      }
    } else {
      handle(StopRequested{signal});
    }
  }

  void stop_at_time_limit() {
    if (status_.exit_code) return;
    output_.say(fmt::format("the --time-limit of {} is up.",
                            format_duration(job_.line.supervision.time_limit)));
    stop(SIGTERM);
  }

  void look_for_hang() {
    if (hang_watch_.look(attempt_->progress())) {
      report_hang();
      return;
    }
    const auto pause = job_.line.supervision.hang_timeout / HangWatch::kLooksPerTimeout;
    hang_timer_.start(std::max(pause, milliseconds(1)), [this] { look_for_hang(); });
  }

  void report_hang() {
    Hang hang = find_laggards(attempt_->live_ranks());
    if (hang.laggards.empty() || supervisor_.is_ending()) return;
    const RankState first = hang.laggards.front();
    hang.timeout = job_.line.supervision.hang_timeout;
    hang.output_is_blocked = attempt_->is_output_blocked(first.rank);
    events_.add("hang", {{"attempt", attempt_->number()}, {"rank", first.rank}});
    gather_stacks(io_, attempt_, {first},
                  [this, hang, attempt = attempt_](const Stacks& stacks) mutable {
                    if (!stacks.empty()) hang.stack = stacks.begin()->second;
                    if (attempt == attempt_) handle(hang);
                  });
  }

  void handle(const Event& event) {
    for (const Action& action : supervisor_.handle(event)) {
      std::visit([this](const auto& specific) { perform(specific); }, action);
    }
  }

  void perform(const SignalRanks& action) {
    attempt_->ask_to_stop(action.signal, supervisor_.outcome().stop_signal
                                             ? proto::Order::kSaveAndStop
                                             : proto::Order::kAbandon);
  }

  void perform(const StartTimer& action) {
    policy_timer_.start(action.duration, [this] { handle(TimerExpired{}); });
  }

  void perform(const Restart& /*action*/) {
    const int next = attempt_->number() + 1;
    end_attempt();
    events_.add("restart", {{"attempt", next}});
    output_.say(
        fmt::format("restarting: {} of at most {}.", next, job_.line.supervision.max_restarts));
    start_attempt(next);
  }
  // NOLINTEND(misc-no-recursion)

  void perform(const Finish& /*action*/) {
    status_.summary = end_attempt();
    status_.exit_code = supervisor_.outcome().exit_code();
    events_.add("job_ended", {{"exit_code", *status_.exit_code}});
    if (status_.detached && setting_.directory != nullptr) {
      setting_.directory->save_status(status());
    }
    if (is_impatient_) last_write_.start(kLastWrite, [this] { close(); });
    output_.when_written([this] { close(); });
  }

  // Returns the summary that it has printed.
  std::optional<std::string> end_attempt() {
    policy_timer_.cancel();
    hang_timer_.cancel();
    end_descendants(kGraceForLeftovers);
    attempt_->finish();
    save_requests_.close();
    auto summary = summarize(supervisor_.outcome(), host_name());
    if (!summary || setting_.deadline) return std::nullopt;
    if (const auto culprit = supervisor_.outcome().root_cause()) {
      events_.add("attempt_failed",
                  {{"attempt", attempt_->number()}, {"rank", *culprit}, {"summary", *summary}});
      if (status_.log_dir) *summary += "\n  logs: " + *status_.log_dir;
    }
    output_.print(*summary);
    return summary;
  }

  void close() {
    if (!std::exchange(is_closing_, true)) control_.close(status(), [this] { io_.stop(); });
  }

  proto::JobStatus status() const {
    proto::JobStatus now = status_;
    now.state = supervisor_.is_ending() ? "stopping" : "running";
    if (now.exit_code) now.state = "ended";
    now.attempt = attempt_->number();
    now.ranks = attempt_->status();
    return now;
  }

  void tell_stacks(const ControlServer::Answer& answer) {
    gather_stacks(io_, attempt_, attempt_->live_ranks(),
                  [answer, attempt = attempt_](const Stacks& stacks) {
                    answer(describe_stacks(attempt->status(), stacks));
                  });
  }

  void ask_to_save(const ControlServer::Answer& answer) {
    events_.add("save_requested", {{"attempt", attempt_->number()}});
    save_requests_.add(attempt_, [answer](const proto::SaveResult& result) {
      answer(proto::encode_save_result(result));
    });
  }

  DaemonSetting setting_;
  const JobSpec& job_;
  Inheritance inheritance_;
  proto::JobStatus status_;
  Supervisor supervisor_;
  boost::asio::io_context io_{1};
  Output output_;
  ControlServer control_;
  SignalReader signals_;
  EventLog events_;
  std::shared_ptr<Attempt> attempt_;
  HangWatch hang_watch_;
  SaveRequests save_requests_{io_};
  Timer time_limit_{io_};
  Timer policy_timer_{io_};
  Timer hang_timer_{io_};
  Timer deadline_{io_};
  Timer stop_notice_{io_};
  Timer last_write_{io_};
  std::set<pid_t> newly_stopped_;
  bool is_impatient_ = false;
  bool is_closing_ = false;
};

}  // namespace

JobRecord run_daemon(DaemonSetting setting, FrontLink front) {
  // Never destroyed: handlers that are still queued refer to it, and the process is about to end.
  static Daemon* daemon = nullptr;
  daemon = new Daemon(std::move(setting), std::move(front));
  return daemon->run();
}

proto::JobStatus first_status(const JobSpec& job, const LogLayout& layout) {
  std::error_code no_directory;
  proto::JobStatus status{.id = job.id,
                          .state = "running",
                          .command = job.line.arguments,
                          .directory = std::filesystem::current_path(no_directory),
                          .started = std::time(nullptr),
                          .detached = job.line.detach,
                          .log_dir = layout.kept_directory()};
  status.command.insert(status.command.begin(), job.line.check ? "check" : job.line.program);
  return status;
}

}  // namespace ddplaunch
