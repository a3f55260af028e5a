#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "launcher/cluster/job_spec.h"
#include "launcher/output/output.h"
#include "launcher/process/timer.h"
#include "proto/status_table.h"

namespace ddplaunch {

// Shows a trainer's progress, as this node's first rank publishes it in the status table.
class ProgressDisplay {
 public:
  ProgressDisplay(boost::asio::io_context& io, Output& output, const JobSpec& job);

  // In a job of several nodes, only the first node prints plain lines.
  void start(const proto::StatusTable& status_table, bool is_first_node);
  // With `leave_line`, the live line stays on the terminal as an ordinary one.
  void stop(bool leave_line);

 private:
  void update();
  void draw();
  void print_after(std::chrono::seconds pause);

  Output& output_;
  bool is_wanted_;
  bool is_live_;
  bool has_colour_;
  Timer timer_;
  std::optional<proto::StatusTable> status_table_;
  proto::TrainingProgress progress_;
  std::string metrics_;
  std::string line_;
};

}  // namespace ddplaunch
