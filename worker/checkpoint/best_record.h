#pragma once

#include <ddplaunch/options.h>

#include <cmath>
#include <cstdint>
#include <optional>

namespace ddplaunch {

// Judges the values that save_if_best is given.
//
// After a restart the best on disk may come from a step that the job has yet to reach again. The
// steps until then must get the answers that they got before, or early stopping would end them.
class BestRecord {
 public:
  struct Stored {
    double value;
    std::int64_t step;
  };
  struct Verdict {
    bool is_best = false;
    bool must_be_saved = false;
  };

  Verdict judge(double value, Best goal, std::int64_t step) {
    const auto beats = [&](double one, double other) {
      return goal == Best::kMin ? one < other : one > other;
    };
    if (std::isnan(value) || (so_far && !beats(value, *so_far))) return {};
    if (on_disk && step > on_disk->step && !beats(value, on_disk->value)) return {};
    if (on_disk && step == on_disk->step && beats(on_disk->value, value)) return {};
    so_far = value;
    if (on_disk && !beats(value, on_disk->value)) return {.is_best = true};
    on_disk = {.value = value, .step = step};
    return {.is_best = true, .must_be_saved = true};
  }

  std::optional<double> so_far;  // In the steps up to the present one. Checkpoints hold it.
  std::optional<Stored> on_disk;
};

}  // namespace ddplaunch
