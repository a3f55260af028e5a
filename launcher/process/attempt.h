#pragma once

#include <array>
#include <boost/asio/io_context.hpp>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "launcher/cluster/job_spec.h"
#include "launcher/output/capture.h"
#include "launcher/process/spawn.h"
#include "launcher/process/standby.h"
#include "launcher/process/store_server.h"
#include "launcher/supervisor/outcome.h"
#include "proto/control.h"
#include "proto/status_table.h"

namespace ddplaunch {

// This node's processes, from one start of the job until the last of them has ended. Parameters
// named `rank` are global ranks.
class Attempt {
 public:
  struct Config {
    const JobSpec& job;
    const LogLayout& layout;
    InheritedState inherited;
    boost::asio::io_context& io;
    Output& output;
  };

  // What the launcher keeps from one attempt to the next.
  struct Lasting {
    Standbys standbys;
    FileDescriptor snapshots{};
  };

  // Starts the ranks, or throws Error. A trainer's rank 0 inherits the socket `store`.
  Attempt(const Config& config, const proto::Start& start, FileDescriptor store, Lasting& lasting);

  int number() const { return start_.attempt; }
  const proto::StatusTable& status_table() const { return status_table_; }
  // Nothing if `pid` is not a live rank.
  std::optional<int> rank_of(pid_t pid) const;

  // For a rank that has just been reaped, with what wait() gave.
  RankExited note_exit(int rank, int wait_status);
  void note_stopped(int rank, bool stopped);
  void stop_serving_store() { store_server_.reset(); }
  // Call after all descendants have ended. Passes on the remaining output.
  void finish();

  // ask_to_stop() also signals each rank's children, and continues ranks that are stopped.
  void ask_to_stop(const proto::Signal& signal) const;
  void notify(int signal) const;

  // Asks only one rank, since the ranks agree among themselves. Returns the request's number.
  std::uint64_t request_save() const { return status_table_.request_save(0); }
  proto::CheckpointStatus checkpoint_status() const { return status_table_.checkpoint_status(0); }

  // Only a trainer answers, and not while it is stopped.
  void request_stack(int rank) const;
  std::optional<std::string> take_stack(int rank) const {
    return status_table_.take_stack(local_rank_of(rank));
  }

  bool has_live_ranks() const { return !live_.empty(); }
  std::vector<proto::RankDetails> rank_details() const;
  std::vector<proto::RankStatus> status() const;
  // The lines that a trainer has sent so far.
  const std::string& messages_of(int rank);

 private:
  struct Rank {
    pid_t pid = 0;
    bool exited = false;
    bool stopped = false;
    std::array<std::shared_ptr<Capture>, 2> captures;  // For each Channel.
    std::filesystem::path error_file;
    FileDescriptor reports;
    std::string messages;
    std::uint64_t stops_and_starts = 0;
  };

  void serve_store(FileDescriptor socket);
  void start_rank(int local_rank, const FileDescriptor& store, Lasting& lasting);
  int local_rank_of(int rank) const { return rank - start_.first_rank; }
  Rank& at(int rank) { return ranks_.at(static_cast<std::size_t>(local_rank_of(rank))); }
  const Rank& at(int rank) const {
    return ranks_.at(static_cast<std::size_t>(local_rank_of(rank)));
  }

  Config config_;
  proto::Start start_;
  proto::StatusTable status_table_;
  std::optional<StoreServer> store_server_;
  std::vector<Rank> ranks_;
  std::map<pid_t, int> live_;
};

}  // namespace ddplaunch
