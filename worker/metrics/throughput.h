#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "proto/status_table.h"

namespace ddplaunch {

// The position of a global batch in its loader's epochs.
struct BatchPosition {
  std::int64_t epoch = 0;
  std::optional<std::int64_t> epochs{};
  double epoch_done = 0;  // From 0 to 1, with this batch.
  std::size_t samples = 0;
};

// Computes the run's progress, its speed and the time that is left.
class Throughput {
 public:
  using Time = std::chrono::steady_clock::time_point;

  explicit Throughput(std::optional<int> max_steps) : max_steps_(max_steps) {}

  void set_total_steps(std::int64_t steps) { total_steps_ = steps; }
  // A batch counts only if a backward follows it, so validation batches do not count.
  void on_batch(const BatchPosition& position) { returned_ = position; }
  void on_backward();

  proto::TrainingProgress on_step(std::int64_t step, Time now);

 private:
  struct Sample {
    Time time;
    std::int64_t step;
    std::size_t samples;
    double epochs_done;
  };

  void estimate_end(proto::TrainingProgress& progress, const Sample& now) const;

  std::optional<std::int64_t> max_steps_;
  std::optional<std::int64_t> total_steps_;
  std::optional<BatchPosition> returned_;
  std::optional<BatchPosition> trained_on_;
  std::size_t samples_ = 0;
  std::optional<Sample> latest_;
  Sample first_{};  // The time left is estimated from the whole run, pauses included.
  Sample older_{};  // The rate is measured over the last few seconds.
  Sample newer_{};
};

}  // namespace ddplaunch
