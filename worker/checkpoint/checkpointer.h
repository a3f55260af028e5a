#pragma once

#include <ddplaunch/options.h>

#include <cmath>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "worker/checkpoint/frozen_base.h"
#include "worker/checkpoint/snapshots.h"
#include "worker/checkpoint/store.h"
#include "worker/checkpoint/tracked.h"
#include "worker/parallel/finite_check.h"
#include "worker/parallel/random_streams.h"

namespace ddplaunch::detail {

// Judges the values that save_if_best is given.
//
// After a restart, the best checkpoint may come from a step that the job has not reached again. The
// steps before it must get the same answers as before, or early stopping would end the job.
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

  std::optional<double> so_far;  // The best value up to the current step. Checkpoints hold it.
  std::optional<Stored> on_disk;
};

// Implements Checkpoints. The comments there also describe the functions of the same names here.
class Checkpointer {
 public:
  // Collective.
  Checkpointer(const World& world, const StatusReporter& status, ParameterRegistry& registry,
               RandomStreams& random, FiniteCheck& finite_check, Snapshots& snapshots,
               const std::filesystem::path& directory, const CheckpointOptions& options);

  c10::Device device() const { return group_.device(); }
  const CheckpointOptions& options() const { return options_; }
  // Null if the directory is read-only. A write may outlast this object.
  const std::shared_ptr<Writer>& writer() const { return store_.writer(); }

  void track(const std::string& name, const Trackable& what, bool per_rank);
  // Returns the checkpoint's step.
  std::optional<std::int64_t> restore();
  void save(std::int64_t step, std::function<void()> on_disk = {});
  void wait() const;
  bool save_if_best(double value, Best goal, std::int64_t step);
  bool restore_best();

  // Call it at the first step, so that a problem with saving shows at once and not hours later.
  void prepare_to_save();

  // A trainer that saves only by calling save() may have a state that is complete only there.
  bool allows_snapshots() const {
    return has_restored_ && (options_.every_steps > 0 || options_.interval.count() > 0);
  }
  // Collective. It takes one only if `can` holds on all ranks.
  void take_snapshot(std::int64_t step, bool can);

  // When a step has last saved. A snapshot keeps this, or frequent restarts would prevent all
  // saves.
  std::chrono::steady_clock::time_point last_save = std::chrono::steady_clock::now();

 private:
  static constexpr const char* kStepKey = "ddplaunch/step";
  static constexpr const char* kBestKey = "ddplaunch/best";

  void take_base();
  void require_can_save() const;
  std::optional<FoundCheckpoint> find_or_fail(proto::Series series);
  std::optional<FoundCheckpoint> find_newest_step();
  StateDict collect(std::int64_t step) const;
  void overwrite(LoadPlan& load_plan, const std::filesystem::path& checkpoint);
  void recall_best(Best goal);
  std::int64_t leave_out_frozen(StateDict& state);
  void write(StateDict state, std::int64_t step, std::optional<double> best,
             std::function<void()> on_disk);

  const ProcessGroup& group_;
  const StatusReporter& status_;
  ParameterRegistry& registry_;
  RandomStreams& random_;
  FiniteCheck& finite_check_;
  Snapshots& snapshots_;
  CheckpointOptions options_;
  Tracked tracked_;
  FrozenBase base_;
  CheckpointStore store_;
  BestRecord best_;
  std::optional<Best> goal_;
  bool awaits_restore_;
  bool has_restored_ = false;
  std::set<std::string> untracked_names_;  // Names that restore() found, and that were not tracked.
  std::set<std::string> unequal_names_;    // Each has had its warning.
};

}  // namespace ddplaunch::detail
