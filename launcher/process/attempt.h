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
#include "launcher/supervisor/outcome.h"
#include "proto/control.h"
#include "proto/progress.h"

namespace ddplaunch {

// The ranks' processes, from one start of the job until the last has ended.
class Attempt {
 public:
  struct Setting {
    const JobSpec& job;
    const LogLayout& layout;
    Inheritance inheritance;
    boost::asio::io_context& io;
    Output& output;
  };

  // Starts them, with an empty store. Throws Error if it cannot.
  Attempt(const Setting& setting, int number);

  int number() const { return number_; }
  // Nothing for a process that is no live rank.
  std::optional<int> rank_of(pid_t pid) const;

  // For a rank that has just been reaped, with what wait() gave.
  RankExited note_exit(int rank, int wait_status);
  void note_stopped(int rank, bool stopped) { at(rank).stopped = stopped; }
  // Once all descendants have been ended. Passes on the last of the output.
  void finish();

  // The first reaches each rank's children too, and wakes those that are stopped.
  void ask_to_stop(int signal, proto::Order order) const;
  void notify(int signal) const;

  // The ranks agree among themselves, so one is asked. Returns the request's number.
  std::uint64_t request_save() const { return board_.request_save(0); }
  proto::Saves saves() const { return board_.saves(0); }

  // Only a trainer answers, and not while it is stopped.
  void request_stack(int rank) const;
  std::optional<std::string> take_stack(int rank) const { return board_.take_stack(rank); }

  bool is_output_blocked(int rank) const;
  std::vector<RankState> live_ranks() const;
  // For HangWatch.
  std::optional<std::uint64_t> progress() const;
  std::vector<proto::RankStatus> status() const;
  std::vector<std::vector<proto::Message>> take_messages();

 private:
  struct Rank {
    pid_t pid = 0;
    bool exited = false;
    bool stopped = false;
    std::array<std::shared_ptr<Capture>, 2> captures;  // For each Channel.
    std::filesystem::path error_file;
    FileDescriptor reports;
    std::vector<proto::Message> messages;
  };

  void start_rank(int rank, std::uint16_t store_port, const FileDescriptor& store_socket);
  std::optional<proto::Failure> read_report(Rank& rank) const;
  std::optional<int> rank_behind(int rank) const;
  Rank& at(int rank) { return ranks_.at(static_cast<std::size_t>(rank)); }
  const Rank& at(int rank) const { return ranks_.at(static_cast<std::size_t>(rank)); }

  Setting setting_;
  int number_;
  proto::ProgressBoard board_;
  std::vector<Rank> ranks_;
  std::map<pid_t, int> live_;
};

}  // namespace ddplaunch
