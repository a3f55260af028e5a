#pragma once

#include <chrono>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>

#include "worker/checkpoint/checkpointer.h"
#include "worker/metrics/time_sheet.h"

namespace ddplaunch {

// Where the ranks agree to save, or to stop. It also sees every write to its end.
class StepBoundary {
 public:
  StepBoundary(const Group& group, DataParallel& parallel, RandomStreams& random, TimeSheet& time,
               std::optional<int> max_steps)
      : group_(group), parallel_(parallel), random_(random), time_(time), max_steps_(max_steps) {}

  // Collective. Steps save to it for as long as the caller keeps it.
  std::shared_ptr<detail::Checkpointer> open(const std::filesystem::path& directory,
                                             const CheckpointOptions& options);
  // Collective. These two throw Stopped.
  void on_step(std::int64_t step);
  void on_restore(std::int64_t step);

  // Set once Stopped has been thrown.
  std::optional<int> exit_code() const { return exit_code_; }

  void wait_for_writes();
  // For a rank that has failed, so that the failure does not take a checkpoint with it.
  void linger_for_writes() const;

 private:
  using Clock = std::chrono::steady_clock;
  struct Open {
    std::int64_t number;
    std::weak_ptr<detail::Checkpointer> checkpointer;
    std::shared_ptr<Writer> writer;
    Clock::time_point last_save = Clock::now();
    bool is_prepared = false;
  };

  std::ptrdiff_t count_live() const;
  Rider::Ballot cast() const;
  Rider::Ballot tally();
  // Returns whether anything is being saved.
  bool save_where_due(std::int64_t step, bool everywhere, std::int64_t number_due_by_time);
  [[noreturn]] void stop(int exit_code);

  const Group& group_;
  DataParallel& parallel_;
  RandomStreams& random_;
  TimeSheet& time_;
  std::optional<int> max_steps_;
  std::list<Open> open_;
  std::int64_t opened_ = 0;
  Clock::time_point last_step_ = Clock::now();
  Clock::duration step_time_ = Clock::duration::max();
  std::optional<int> exit_code_;
};

}  // namespace ddplaunch
