#pragma once

#include <ddplaunch/stream.h>

#include <memory>
#include <set>
#include <vector>

#include "worker/comm/world.h"
#include "worker/data/batch_source.h"
#include "worker/data/stream_batch.h"

namespace ddplaunch {

// The same on all ranks.
struct StreamPosition {
  StreamLayout layout;
  std::int64_t steps_done = 0;
  std::vector<PartitionCursor> cursors;  // Of all partitions.
  std::int64_t skipped_samples = 0;      // In the whole run.
};

// The batches of a stream. The ranks sum a few numbers for each batch. That tells them where the
// epoch ends, and gives each of them the whole position for a checkpoint.
class StreamSource final : public BatchSource {
 public:
  // What a checkpoint holds besides the position.
  struct Saved {
    std::uint64_t seed = 0;
    std::vector<std::int64_t> lengths;  // Empty if they are unknown.
    std::set<std::size_t> skipped_shards;
  };

  // Collective. Throws a usage Error for options that cannot work.
  StreamSource(World& world, detail::StreamDataset dataset, const LoaderOptions& options,
               const StreamOptions& streaming, std::uint64_t seed);

  std::int64_t count_steps(std::int64_t epoch) override;
  EpochPosition start_of_epoch() const override;
  Skipped skipped() const override;
  EpochPosition start_pass(const PassInfo& pass,
                           const std::optional<EpochPosition>& resumed) override;
  std::shared_ptr<PendingBatch> plan_next() override;
  void cancel_reads() override;
  void end_pass() override { pass_.reset(); }

  const Saved& saved() const { return saved_; }
  // Why an epoch that another run has started cannot go on here. Empty if it can.
  std::string why_unresumable(const EpochPosition& position, const Saved& saved) const;
  void restore(const EpochPosition& position, Saved saved);

 private:
  class Pending;

  void measure_shards();
  StreamLayout choose_layout() const;
  std::int64_t known_samples() const;
  void note_trouble(const StreamTrouble& trouble);
  // Collective. Nothing at the end of the epoch.
  std::optional<ReadBatch> agree_on_step(StreamBatch& own);
  double estimate_epoch_done() const;
  const std::vector<detail::AnySample>& spare_samples();

  World& world_;
  const ProcessGroup& group_ = world_.use_mesh().data();  // The ranks that divide a batch.
  detail::StreamDataset dataset_;
  LoaderOptions options_;
  StreamOptions streaming_;
  std::uint64_t digest_;
  StreamLayout layout_;  // For the epochs that start in this run.
  std::vector<std::int64_t> measured_lengths_;
  std::set<std::size_t> unmeasured_shards_;
  Saved saved_;
  std::int64_t skipped_samples_ = 0;
  bool has_warned_of_samples_ = false;
  std::vector<detail::AnySample> spare_samples_;

  std::unique_ptr<StreamPass> pass_;
  std::uint64_t seed_of_samples_ = 0;
  std::int64_t next_step_ = 0;
  std::int64_t samples_in_pass_ = 0;  // 0 if it is unknown.
  EpochPosition position_;  // After the latest batch that has reached the training thread.
};

}  // namespace ddplaunch
