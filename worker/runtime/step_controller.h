#pragma once

#include <chrono>
#include <filesystem>
#include <list>
#include <memory>
#include <optional>

#include "worker/checkpoint/checkpointer.h"
#include "worker/metrics/metrics.h"
#include "worker/metrics/phase_timer.h"
#include "worker/parallel/data_parallel.h"

namespace ddplaunch {

// Counts the steps. After each one, it has the ranks agree on whether to save and whether to stop.
class StepController {
 public:
  StepController(const StatusReporter& status, ControlFlags& control, DataParallel& parallel,
                 Snapshots& snapshots, Metrics& metrics, PhaseTimer& timer,
                 std::optional<int> max_steps)
      : group_(parallel.group()),
        status_(status),
        control_(control),
        parallel_(parallel),
        snapshots_(snapshots),
        metrics_(metrics),
        timer_(timer),
        max_steps_(max_steps) {}

  std::int64_t steps() const { return steps_; }
  // Returns the new count.
  std::int64_t count_step();
  PhaseTimer& timer() const { return timer_; }

  // Collective. Steps save to what `make` returns, for as long as the caller keeps that.
  std::shared_ptr<detail::Checkpointer> open(
      bool read_only, const std::function<std::shared_ptr<detail::Checkpointer>()>& make);

  // Both are collective, and throw Stopped if the job must end here.
  void save_or_stop();
  void resume_at(std::int64_t step, bool read_only);
  // Set once Stopped has been thrown.
  std::optional<int> exit_code() const { return exit_code_; }

  void wait_for_writes();
  // For a rank that has failed, so that a checkpoint that is being written is not lost too.
  void wait_briefly_for_writes() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Directory {
    std::int64_t number;
    std::weak_ptr<detail::Checkpointer> checkpointer;
    std::shared_ptr<Writer> writer;
    bool is_prepared = false;
  };

  std::ptrdiff_t count_open() const;
  ControlFlags::Values own_flags() const;
  ControlFlags::Values sum_flags();
  // Returns true if it has met a request for a save.
  bool save_where_due(bool is_requested, std::int64_t number_due_by_time);
  // Null unless exactly one directory is open, as a snapshot must have all of the trainer's state.
  std::shared_ptr<detail::Checkpointer> subject_of_snapshots() const;
  bool wants_snapshot() const;
  void take_snapshot();
  [[noreturn]] void stop(int exit_code);

  const ProcessGroup& group_;
  const StatusReporter& status_;
  ControlFlags& control_;
  DataParallel& parallel_;
  Snapshots& snapshots_;
  Metrics& metrics_;
  PhaseTimer& timer_;
  std::optional<int> max_steps_;
  std::int64_t steps_ = 0;
  std::list<Directory> directories_;
  std::int64_t directories_opened_ = 0;
  Clock::time_point last_step_ = Clock::now();
  Clock::duration step_time_ = Clock::duration::max();
  std::optional<int> exit_code_;
};

}  // namespace ddplaunch
