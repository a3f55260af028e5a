#include "launcher/daemon/local_ranks.h"

#include <sys/wait.h>

#include <boost/asio/post.hpp>
#include <utility>

#include "common/error.h"
#include "launcher/daemon/requests.h"
#include "launcher/process/descendants.h"
#include "proto/snapshot_memory.h"

namespace ddplaunch {
namespace {

// Time for the ranks' remaining children to finish, such as a tee or Python's resource tracker.
constexpr std::chrono::milliseconds kGraceForLeftovers(500);
// A rank looks stopped for less than this when a debugger attaches or the whole job is suspended.
constexpr std::chrono::milliseconds kStoppedWarningDelay(1000);
// Standbys start after the ranks have, so that they neither slow that down nor burden a short job.
constexpr std::chrono::milliseconds kStandbyDelay(2000);

}  // namespace

LocalRanks::LocalRanks(const Attempt::Config& config, EventLog& events, Send to_leader)
    : config_(config),
      events_(events),
      to_leader_(std::move(to_leader)),
      lasting_{{config.job, config.inherited}},
      save_requests_(config.io),
      progress_(config.io, config.output, config.job),
      stop_notice_(config.io),
      standby_timer_(config.io) {}

std::vector<proto::RankStatus> LocalRanks::status() const {
  return attempt_ ? attempt_->status() : std::vector<proto::RankStatus>();
}

void LocalRanks::start(const proto::Start& start, FileDescriptor store) {
  try {
    keep_memory_for(start.job_uid);
    attempt_ = std::make_shared<Attempt>(config_, start, std::move(store), lasting_);
  } catch (const Error& error) {
    lasting_.standbys.dismiss();
    end_descendants({});
    to_leader_(proto::CannotStart{error.exit_code(), error.what()});
    return;
  }
  is_running_ = true;
  progress_.start(attempt_->status_table(), start.first_rank == 0);
  for (const auto& rank : attempt_->status()) {
    events_.add("rank_started", {{"attempt", start.attempt},
                                 {"rank", rank.rank},
                                 {"pid", rank.pid},
                                 {"device", rank.device}});
  }
  // Spawning resets SIGCHLD's action, which drops a pending one.
  post(config_.io, [this] { reap(0); });
  standby_timer_.start(kStandbyDelay, [this, start] {
    lasting_.standbys.start(start);
    reap(0);
  });
}

// A launcher that was cut off may find a new job of the same id, to which its snapshots are
// foreign.
void LocalRanks::keep_memory_for(const std::string& job_uid) {
  const CommandLine& line = config_.job.line;
  if (!config_.job.program.is_trainer || !line.may_restart() ||
      line.settings.snapshot_percent == 0) {
    return;
  }
  if (std::exchange(job_uid_, job_uid) == job_uid) return;
  lasting_.snapshots = proto::create_snapshot_memory(line.cluster.secret, job_uid);
}

void LocalRanks::signal(const proto::Signal& signal) const {
  if (is_running_) attempt_->ask_to_stop(signal);
}

void LocalRanks::notify(int signal) const {
  if (is_running_) attempt_->notify(signal);
}

void LocalRanks::report_status(const proto::StatusRequest& request) {
  if (is_running_) {
    answer_status_request(config_.io, attempt_, request, to_leader_);
  } else {
    to_leader_(proto::StatusReply{.id = request.id});
  }
}

void LocalRanks::ask_to_save(const SaveRequests::Answer& answer) {
  events_.add("save_requested", {{"attempt", attempt()}});
  save_requests_.add(attempt_, answer);
}

void LocalRanks::end(bool is_last) {
  standby_timer_.cancel();
  if (is_last) {
    lasting_.standbys.dismiss();
    lasting_.snapshots = {};
  }
  if (!std::exchange(is_running_, false)) return;
  progress_.stop(/*leave_line=*/false);
  // Ranks are still alive here if the job has ended without them.
  attempt_->ask_to_stop({SIGKILL, proto::StopOrder::kAbandon});
  attempt_->stop_serving_store();
  end_descendants(kGraceForLeftovers, lasting_.standbys.pids());
  post(config_.io, [this] { reap(0); });  // The wait may have taken a standby's SIGCHLD.
  attempt_->finish();
  save_requests_.close();
}

// Several exits may produce one SIGCHLD, and wait() returns children in the order of their start.
void LocalRanks::reap(pid_t first) {
  int status = 0;
  constexpr int kAnyChange = WNOHANG | WUNTRACED | WCONTINUED;
  pid_t pid = first > 0 && waitpid(first, &status, kAnyChange) == first
                  ? first
                  : waitpid(-1, &status, kAnyChange);
  for (; pid > 0; pid = waitpid(-1, &status, kAnyChange)) {
    if (WIFEXITED(status) || WIFSIGNALED(status)) lasting_.standbys.forget(pid);
    if (const auto rank = is_running_ ? attempt_->rank_of(pid) : std::nullopt) {
      on_rank_changed(*rank, pid, status);
    }
  }
}

void LocalRanks::on_rank_changed(int rank, pid_t pid, int wait_status) {
  if (WIFSTOPPED(wait_status) || WIFCONTINUED(wait_status)) {
    attempt_->note_stopped(rank, WIFSTOPPED(wait_status));
    newly_stopped_.insert(pid);
    if (!stop_notice_.is_running()) {
      stop_notice_.start(kStoppedWarningDelay, [this] { warn_of_stopped_ranks(); });
    }
    return;
  }
  const RankExited exit = attempt_->note_exit(rank, wait_status);
  events_.add(
      "rank_exited",
      {{"attempt", attempt()}, {"rank", rank}, {"code", exit.code}, {"signal", exit.signal}});
  if (exit.failed()) progress_.stop(/*leave_line=*/exit.code != kExitRunAgain);
  to_leader_(exit);
}

void LocalRanks::warn_of_stopped_ranks() {
  for (const auto& rank : attempt_->status()) {
    if (!newly_stopped_.contains(rank.pid) || rank.state != "stopped") continue;
    events_.add("rank_stopped", {{"attempt", attempt()}, {"rank", rank.rank}});
    config_.output.print_notice(
        fmt::format("warning: rank {} has been stopped by a signal, and the job waits for it. To "
                    "go on: kill -CONT {}",
                    rank.rank, rank.pid));
  }
  newly_stopped_.clear();
}

}  // namespace ddplaunch
