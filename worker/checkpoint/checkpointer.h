#pragma once

#include <ddplaunch/options.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "worker/checkpoint/best_record.h"
#include "worker/checkpoint/finder.h"
#include "worker/checkpoint/tracked.h"
#include "worker/checkpoint/writer.h"
#include "worker/parallel/data_parallel.h"
#include "worker/parallel/random_streams.h"

namespace ddplaunch::detail {

// What stands behind a Checkpoints, whose comments hold for the functions of the same names.
class Checkpointer {
 public:
  // Collective.
  Checkpointer(const Group& group, const DataParallel& parallel, RandomStreams& random,
               const std::filesystem::path& directory, const CheckpointOptions& options);

  const CheckpointOptions& options() const { return options_; }
  // Null if it is only for reading. A write may outlast this object.
  const std::shared_ptr<Writer>& writer() const { return writer_; }

  void track(const std::string& name, const Trackable& what, bool per_rank);
  // Returns the checkpoint's step.
  std::optional<std::int64_t> restore();
  void save(std::int64_t step, std::function<void()> on_disk = {});
  void wait();
  bool save_if_best(double value, Best goal, std::int64_t step);
  bool restore_best();

  // For the first step, so that what would stand in the way of a save shows now, and not hours on.
  void prepare_to_save();

 private:
  static constexpr const char* kStepKey = "ddplaunch/step";
  static constexpr const char* kBestKey = "ddplaunch/best";

  void require_fit_to_save() const;
  void claim_directory();
  std::optional<FoundCheckpoint> find_or_fail(proto::Series series);
  void overwrite(Restoration& restoration, const std::filesystem::path& checkpoint) const;
  void recall_best(Best goal);
  void write(const Contents& contents, std::int64_t step, std::optional<double> best,
             std::function<void()> on_disk);

  const Group& group_;
  const DataParallel& parallel_;
  RandomStreams& random_;
  std::filesystem::path directory_;
  CheckpointOptions options_;
  Tracked tracked_;
  Finder finder_;
  std::shared_ptr<const Keeper> keeper_;  // Only rank 0 has one.
  std::shared_ptr<Writer> writer_;
  BestRecord best_;
  std::optional<Best> goal_;
  bool awaits_restore_ = false;
  std::set<std::string> passed_over_;  // Names that restore() found, and that were not tracked.
  bool has_warned_of_unequal_ = false;
};

}  // namespace ddplaunch::detail
