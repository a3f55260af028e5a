#include "launcher/daemon/daemon.h"

#include <boost/asio/post.hpp>
#include <boost/json/value_from.hpp>
#include <ctime>

#include "common/error.h"
#include "common/units.h"
#include "launcher/daemon/cluster_node.h"
#include "launcher/daemon/control_server.h"
#include "launcher/daemon/local_ranks.h"
#include "launcher/daemon/requests.h"
#include "launcher/process/signal_reader.h"
#include "launcher/report/summary.h"

namespace ddplaunch {
namespace {

// How long a reader has to take the last output of a job that was told to stop.
constexpr std::chrono::milliseconds kFinalWriteTimeout(1000);

// Each rank takes several of our descriptors, and the usual limit is 1024.
InheritedState raise_file_limit(const sigset_t& ranks_mask) {
  InheritedState found{.blocked_signals = ranks_mask};
  getrlimit(RLIMIT_NOFILE, &found.open_files);
  const rlimit raised{found.open_files.rlim_max, found.open_files.rlim_max};
  setrlimit(RLIMIT_NOFILE, &raised);
  return found;
}

class Daemon {
 public:
  Daemon(DaemonConfig config, FrontLink front)
      : config_(std::move(config)),
        job_(config_.job),
        inherited_(raise_file_limit(front.ranks_mask)),
        status_(first_status(job_, config_.layout)),
        output_(io_, {.on_closed_pipe = [this] { post(io_, [this] { stop(SIGPIPE); }); },
                      .on_new_text = [this] { control_.on_new_output(); }}),
        control_(io_, std::move(config_.listener), output_.history(),
                 {.status = [this](const auto& answer) { reply_with_status(answer); },
                  .stacks = [this](const auto& answer) { reply_with_stacks(answer); },
                  .save = [this](const auto& answer) { ask_to_save(answer); },
                  .stop = [this] { stop(SIGTERM); }}),
        signals_(io_, std::move(front),
                 {.on_forwarded = [this](int signal) { on_signal(signal, /*forwarded=*/true); },
                  .on_direct = [this](int signal) { on_signal(signal, /*forwarded=*/false); },
                  .on_children_changed = [this](pid_t first) { ranks_.reap(first); },
                  .on_front_lost = [this] { on_front_lost(); }}),
        events_(output_, config_.layout.events_file()),
        ranks_({job_, config_.layout, inherited_, io_, output_}, events_,
               [this](const auto& message) { node_.send_to_leader(message); }),
        node_(io_, job_, config_.deadline, [this](const auto& message) { receive(message); }) {}

  proto::Ending run() {
    events_.add("job_started",
                {{"id", job_.id}, {"command", boost::json::value_from(status_.command)}});
    if (const auto limit = job_.line.supervision.time_limit; limit.count() > 0) {
      time_limit_.start(limit, [this] { stop_at_time_limit(); });
    }
    node_.start();
    io_.run();
    return ending_;
  }

 private:
  using OnRankDetails = std::function<void(const std::vector<proto::RankDetails>&)>;

  void receive(const proto::ClusterMessage& message) {
    std::visit([this](const auto& specific) { on(specific); }, message);
  }

  void on(const auto& /*for_the_leader*/) {}
  void on(const proto::Notice& notice) { output_.print_notice(notice.text); }
  void on(const proto::StatusRequest& request) { ranks_.report_status(request); }

  void on(const proto::Start& start) {
    if (ending_.exit_code) return;
    is_stopping_ = false;
    if (job_.line.cluster.spans_nodes()) {
      events_.add("node_started", {{"attempt", start.attempt},
                                   {"node", start.node_rank},
                                   {"nodes", start.nodes},
                                   {"world_size", start.world_size}});
    }
    ranks_.start(start, node_.take_store());
  }

  void on(const proto::Signal& signal) {
    is_stopping_ = is_stopping_ || signal.signal != 0;
    if (signal.order == proto::StopOrder::kSaveAndStop) node_.forbid_failover();
    ranks_.signal(signal);
  }

  void on(const proto::StatusReply& reply) {
    if (const auto query = queries_.extract(reply.id)) query.mapped()(reply.ranks);
  }

  void on(const proto::Ending& ending) {
    if (ending_.exit_code) return;
    ranks_.end(/*is_last=*/ending.exit_code.has_value());
    if (!node_.has_leader()) drop_queries();
    const auto summary = print_summary(ending);
    if (ending.exit_code) {
      finish(ending, summary);
    } else {
      events_.add("restart", {{"attempt", ranks_.attempt() + 1}});
      output_.print_notice(ending.restart.value_or(""));
    }
  }

  std::optional<std::string> print_summary(const proto::Ending& ending) {
    std::optional<std::string> summary = ending.summary;
    if (!summary || config_.deadline) return std::nullopt;
    if (ending.culprit) {
      boost::json::object fields{{"attempt", ranks_.attempt()}, {"rank", *ending.culprit}};
      if (ending.is_hang) events_.add("hang", fields);
      fields["summary"] = *summary;
      events_.add("attempt_failed", fields);
      if (status_.log_dir) *summary += "\n  logs: " + *status_.log_dir;
    }
    output_.print(*summary);
    return summary;
  }

  void finish(const proto::Ending& ending, const std::optional<std::string>& summary) {
    ending_ = ending;
    status_.summary = summary;
    status_.exit_code = ending.exit_code;
    events_.add("job_ended", {{"exit_code", ending.exit_code.value_or(0)}});
    if (status_.detached && config_.directory != nullptr &&
        !config_.directory->save_status(own_status())) {
      output_.print_notice(fmt::format("warning: cannot record the exit code {} in {}: {}.",
                                       ending.exit_code.value_or(0),
                                       config_.directory->path().string(), errno_text()));
    }
    drop_queries();
    node_.close([this] {
      if (must_exit_soon_) final_write_timer_.start(kFinalWriteTimeout, [this] { close(); });
      output_.when_written([this] { close(); });
    });
  }

  void drop_queries() {
    for (const auto& [id, answer] : std::exchange(queries_, {})) answer({});
  }

  void close() {
    if (!std::exchange(is_closing_, true)) control_.close(own_status(), [this] { io_.stop(); });
  }

  // Ends only this node. The other nodes see it as lost.
  void leave(int signal) {
    node_.leave();
    must_exit_soon_ = true;
    on(ending_without_ranks(kExitSignalBase + signal,
                            fmt::format("stopped by {}.", signal_name(signal))));
  }

  void on_front_lost() {
    if (job_.line.cluster.spans_nodes() && !ending_.exit_code) {
      leave(SIGKILL);
    } else {
      stop(SIGKILL);
    }
  }

  void on_signal(int signal, bool forwarded) {
    if (signal == SIGKILL || job_.line.supervision.stop_signals.contains(signal)) {
      stop(signal);
    } else if (forwarded) {
      // Only forwarded signals are passed on. A sender that signals the daemon directly, as a
      // scheduler does, has signalled the ranks too.
      events_.add("signal", {{"signal", signal}});
      ranks_.notify(signal);
    }
  }

  void stop(int signal) {
    events_.add("stop_requested", {{"signal", signal}});
    // SIGPIPE only means that one reader has gone, so the other output is still written in full.
    if (signal != SIGPIPE) must_exit_soon_ = true;
    if (ending_.exit_code) {
      if (must_exit_soon_ && !final_write_timer_.is_running()) {
        final_write_timer_.start(kFinalWriteTimeout, [this] { close(); });
      }
    } else if (!node_.is_leader() && (!ranks_.has_started() || !node_.has_leader())) {
      leave(signal);  // The job does not depend on this node.
    } else {
      node_.forbid_failover();
      node_.send_to_leader(proto::StopRequested{signal});
    }
  }

  void stop_at_time_limit() {
    if (ending_.exit_code) return;
    output_.print_notice(fmt::format("the --time-limit of {} is up.",
                                     format_duration(job_.line.supervision.time_limit)));
    stop(SIGTERM);
  }

  proto::JobStatus own_status() const {
    proto::JobStatus now = status_;
    now.state = is_stopping_ ? "stopping" : "running";
    if (!ranks_.is_running()) now.state = now.exit_code ? "ended" : "waiting";
    now.attempt = ranks_.attempt();
    now.ranks = ranks_.status();
    return now;
  }

  void query(bool wants_stacks, const OnRankDetails& done) {
    if (ending_.exit_code || !node_.has_leader()) {
      done({});
      return;
    }
    queries_[++queries_made_] = done;
    node_.send_to_leader(proto::Query{queries_made_, wants_stacks});
  }

  void reply_with_status(const ControlServer::Answer& answer) {
    query(/*wants_stacks=*/false, [this, answer](const std::vector<proto::RankDetails>& details) {
      proto::JobStatus now = own_status();
      if (!details.empty()) now.ranks.clear();
      for (const proto::RankDetails& rank : details) now.ranks.push_back(rank.status);
      answer(proto::encode_status(now));
    });
  }

  void reply_with_stacks(const ControlServer::Answer& answer) {
    query(/*wants_stacks=*/true,
          [answer](const auto& details) { answer(describe_stacks(details)); });
  }

  void ask_to_save(const ControlServer::Answer& answer) {
    ranks_.ask_to_save([answer](const auto& result) { answer(proto::encode_save_result(result)); });
  }

  DaemonConfig config_;
  const JobSpec& job_;
  InheritedState inherited_;
  proto::JobStatus status_;
  boost::asio::io_context io_{1};
  Output output_;
  ControlServer control_;
  SignalReader signals_;
  EventLog events_;
  LocalRanks ranks_;
  ClusterNode node_;
  std::map<std::uint64_t, OnRankDetails> queries_;
  std::uint64_t queries_made_ = 0;
  proto::Ending ending_;
  Timer time_limit_{io_};
  Timer final_write_timer_{io_};
  bool is_stopping_ = false;
  bool must_exit_soon_ = false;
  bool is_closing_ = false;
};

}  // namespace

proto::Ending run_daemon(DaemonConfig config, FrontLink front) {
  // Never destroyed: handlers that are still queued refer to it, and the process is about to end.
  static Daemon* daemon = nullptr;
  daemon = new Daemon(std::move(config), std::move(front));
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
