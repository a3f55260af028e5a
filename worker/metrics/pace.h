#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "proto/status_table.h"

namespace ddplaunch {

// Where a global batch lies in its loader's run.
struct BatchPlace {
  std::int64_t epoch = 0;
  std::optional<std::int64_t> epochs{};
  double epoch_done = 0;  // From 0 to 1, with this batch.
  std::size_t samples = 0;
};

// Works out how far the run has come, how fast it goes and how long it has left.
class Pace {
 public:
  using Time = std::chrono::steady_clock::time_point;

  explicit Pace(std::optional<int> max_steps) : max_steps_(max_steps) {}

  void set_total_steps(std::int64_t steps) { total_steps_ = steps; }
  // A batch counts once a backward follows it, so those of a validation do not.
  void note_batch(const BatchPlace& place) { handed_out_ = place; }
  void note_backward();

  proto::TrainingProgress on_step(std::int64_t step, Time now);

 private:
  struct Mark {
    Time time;
    std::int64_t step;
    std::size_t samples;
    double epochs_done;
  };

  void estimate_end(proto::TrainingProgress& course, const Mark& now) const;

  std::optional<std::int64_t> max_steps_;
  std::optional<std::int64_t> total_steps_;
  std::optional<BatchPlace> handed_out_;
  std::optional<BatchPlace> trained_on_;
  std::size_t samples_ = 0;
  std::optional<Mark> latest_;
  Mark first_{};  // The time left goes by the whole run, pauses included,
  Mark older_{};  // and the rate by the last few seconds.
  Mark newer_{};
};

}  // namespace ddplaunch
