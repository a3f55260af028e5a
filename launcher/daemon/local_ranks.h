#pragma once

#include <functional>
#include <memory>
#include <set>

#include "launcher/daemon/event_log.h"
#include "launcher/daemon/progress_display.h"
#include "launcher/daemon/requests.h"
#include "launcher/process/attempt.h"
#include "launcher/process/timer.h"

namespace ddplaunch {

// This node's ranks, across all attempts. It follows the leader's messages, and decides nothing.
class LocalRanks {
 public:
  using Send = std::function<void(const proto::ClusterMessage&)>;

  LocalRanks(const Attempt::Config& config, EventLog& events, Send to_leader);

  bool has_started() const { return attempt_ != nullptr; }
  bool is_running() const { return is_running_; }
  int attempt() const { return attempt_ ? attempt_->number() : 0; }
  std::vector<proto::RankStatus> status() const;

  void start(const proto::Start& start, FileDescriptor store);
  void signal(const proto::Signal& signal) const;
  // Passes on a signal that does not stop the job.
  void notify(int signal) const;
  void report_status(const proto::StatusRequest& request);
  void ask_to_save(const SaveRequests::Answer& answer);
  // Ends whatever is left of the attempt.
  void end(bool is_last);

  // `first` is the child that a SIGCHLD has named, or 0.
  void reap(pid_t first);

 private:
  void keep_memory_for(const std::string& job_uid);
  void on_rank_changed(int rank, pid_t pid, int wait_status);
  void warn_of_stopped_ranks();

  Attempt::Config config_;
  EventLog& events_;
  Send to_leader_;
  Attempt::Lasting lasting_;
  std::string job_uid_;
  std::shared_ptr<Attempt> attempt_;
  bool is_running_ = false;
  SaveRequests save_requests_;
  ProgressDisplay progress_;
  Timer stop_notice_;
  Timer standby_timer_;
  std::set<pid_t> newly_stopped_;
};

}  // namespace ddplaunch
