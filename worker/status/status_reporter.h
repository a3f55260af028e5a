#pragma once

#include <chrono>
#include <cstdint>
#include <string_view>
#include <utility>

#include "proto/status_table.h"

namespace ddplaunch {

// Tells the launcher how far this rank has come, through the rank's slot in the status table.
class StatusReporter {
 public:
  // While a Waiting lives, the rank counts as waiting for other ranks.
  class Waiting {
   public:
    explicit Waiting(StatusReporter& status) : status_(status) {
      status_.table_.set_waiting(status_.slot_, true);
    }
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting() {
      status_.waited_ += std::chrono::steady_clock::now() - start_;
      status_.table_.set_waiting(status_.slot_, false);
    }

   private:
    StatusReporter& status_;
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  };

  StatusReporter(proto::StatusTable table, int slot) : table_(std::move(table)), slot_(slot) {}

  // Any thread may call this one.
  void heartbeat() const { table_.beat(slot_); }
  void set_step(std::int64_t step) const { table_.set_step(slot_, step); }
  void publish_stack(std::string_view stack) const { table_.publish_stack(slot_, stack); }
  void publish_metrics(std::string_view lines) const { table_.publish_metrics(slot_, lines); }
  void publish_progress(const proto::TrainingProgress& progress) const {
    table_.publish_training_progress(slot_, progress);
  }
  bool is_displayed() const { return table_.is_displayed(slot_); }

  // The total time of all Waitings so far.
  std::chrono::nanoseconds time_waited() const { return waited_; }
  const proto::StatusTable& table() const { return table_; }
  int slot() const { return slot_; }

 private:
  proto::StatusTable table_;
  int slot_;
  std::chrono::nanoseconds waited_{};
};

}  // namespace ddplaunch
