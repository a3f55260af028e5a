#pragma once

#include <ddplaunch/detail/batch_stream.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "worker/comm/world.h"
#include "worker/data/batch_source.h"
#include "worker/data/current_slices.h"
#include "worker/data/prefetcher.h"
#include "worker/data/upload.h"
#include "worker/metrics/phase_timer.h"
#include "worker/metrics/throughput.h"

namespace ddplaunch {

// Where a loader resumes.
struct LoaderPosition {
  std::int64_t epoch = 0;
  std::int64_t passes_done = 0;  // Inside epochs(), one epoch can have several passes.
  EpochPosition in_epoch;
};

// What is behind a Loader. It counts epochs and passes. In each pass, the BatchSource plans a
// batch, reads it on one of the Prefetcher's threads, and Upload sends it to the device.
class LoaderPipeline final : public detail::BatchStream {
 public:
  // `seed_of_loader` differs between loaders, and is the same in a resumed run.
  LoaderPipeline(World& world, UploadStream& uploads, PhaseTimer& timer, Throughput& throughput,
                 CurrentSlices& slices, std::unique_ptr<BatchSource> source, int workers,
                 std::uint64_t seed_of_loader);
  LoaderPipeline(const LoaderPipeline&) = delete;
  LoaderPipeline& operator=(const LoaderPipeline&) = delete;
  ~LoaderPipeline() override { end_pass(); }

  std::int64_t steps_per_epoch() const override;
  std::int64_t slice_size() override;
  Skipped skipped() const override { return source_->skipped(); }
  std::int64_t next_epoch() const override { return epoch_ + (epoch_has_started_ ? 1 : 0); }
  std::int64_t epoch_after(std::int64_t held) const override;
  void hold_epoch(std::int64_t epoch, std::int64_t total) override;
  void release_epoch() override { epoch_is_held_ = false; }
  std::shared_ptr<void> start_pass() override;
  detail::AnyBatch next() override;
  void note_use() override;

  BatchSource& source() const { return *source_; }
  // The position after the batch that is in use. After a pass, it is the start of the next epoch.
  LoaderPosition position() const;
  void resume_at(const LoaderPosition& position);

 private:
  struct Pass;

  void stop_reading();
  void end_pass();
  void start_reading(const std::optional<EpochPosition>& resumed);
  Prefetcher::Task read_and_upload(std::shared_ptr<PendingBatch> batch,
                                   std::uint64_t seed_of_pass) const;

  World& world_;
  UploadStream& uploads_;
  PhaseTimer& timer_;
  Throughput& throughput_;
  CurrentSlices& slices_;
  std::unique_ptr<BatchSource> source_;
  int workers_;
  std::uint64_t seed_of_loader_;

  std::int64_t epoch_ = 0;
  bool epoch_has_started_ = false;
  bool epoch_is_held_ = false;
  std::int64_t total_epochs_ = 0;
  std::int64_t passes_done_ = 0;
  std::weak_ptr<Pass> pass_;  // Alive while a loop is in the middle of a pass.
  EpochPosition returned_;
  EpochPosition used_;
  std::optional<LoaderPosition> resumed_;  // Set until the pass that resumes there has started.
  std::optional<Prefetcher> prefetcher_;   // Last, because its threads use the other members.
};

}  // namespace ddplaunch
