#pragma once

#include <ddplaunch/detail/batch_stream.h>
#include <ddplaunch/options.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "worker/comm/world.h"
#include "worker/data/batch_sampler.h"
#include "worker/data/current_slices.h"
#include "worker/data/prefetcher.h"
#include "worker/data/upload.h"
#include "worker/metrics/phase_timer.h"
#include "worker/metrics/throughput.h"

namespace ddplaunch {

// Where a loader resumes. It counts samples, so it is valid at any world size and batch size.
struct LoaderPosition {
  std::int64_t epoch = 0;
  std::int64_t passes_done = 0;  // Inside epochs(), one epoch can have several passes.
  std::int64_t samples_done = 0;
  std::size_t samples = 0;  // In that epoch.
};

// What is behind a Loader. It counts epochs and passes. In each pass a batch goes through four
// stages: BatchSampler picks its samples, the BatchSource reads them on one of the Prefetcher's
// threads, and Upload sends them to the device.
class LoaderPipeline final : public detail::BatchStream {
 public:
  struct Seeds {
    std::uint64_t of_shuffle;  // Unless the options give one.
    std::uint64_t of_loader;   // Differs between loaders, and is the same in a resumed run.
  };

  // Collective. Throws a usage Error for options that cannot work.
  LoaderPipeline(World& world, UploadStream& uploads, PhaseTimer& timer, Throughput& throughput,
                 CurrentSlices& slices, const detail::BatchSource& source,
                 const LoaderOptions& options, Seeds seeds);
  LoaderPipeline(const LoaderPipeline&) = delete;
  LoaderPipeline& operator=(const LoaderPipeline&) = delete;
  ~LoaderPipeline() override { end_pass(); }

  std::int64_t steps_per_epoch() const override;
  std::int64_t slice_size() override;
  std::int64_t next_epoch() const override { return epoch_ + (epoch_has_started_ ? 1 : 0); }
  std::int64_t epoch_after(std::int64_t held) const override;
  void hold_epoch(std::int64_t epoch, std::int64_t total) override;
  void release_epoch() override { epoch_is_held_ = false; }
  std::shared_ptr<void> start_pass() override;
  detail::AnyBatch next() override;
  void note_use() override;

  const Batching& batching() const { return batching_; }
  // The dataset's size when the loader was made.
  std::size_t first_samples() const { return first_samples_; }
  // The position after the batch that is in use. After a pass, it is the start of the next epoch.
  LoaderPosition position() const;
  void resume_at(const LoaderPosition& position, std::optional<std::uint64_t> shuffle_seed);

 private:
  struct Pass;

  void end_pass();
  void follow_dataset();
  std::size_t samples_to_skip();
  Prefetcher::Task read_and_upload(const BatchIndices& indices, std::uint64_t seed_of_pass) const;

  World& world_;
  UploadStream& uploads_;
  PhaseTimer& timer_;
  Throughput& throughput_;
  CurrentSlices& slices_;
  std::function<std::optional<std::size_t>()> count_samples_;
  LoaderOptions options_;
  Batching batching_;
  std::size_t first_samples_;
  std::uint64_t seed_of_loader_;
  std::vector<detail::Fetch> readers_;

  std::int64_t epoch_ = 0;
  bool epoch_has_started_ = false;
  bool epoch_is_held_ = false;
  std::int64_t total_epochs_ = 0;
  std::int64_t passes_done_ = 0;
  std::weak_ptr<Pass> pass_;  // Alive while a loop is in the middle of a pass.
  std::size_t samples_returned_ = 0;
  std::size_t samples_used_ = 0;
  std::optional<LoaderPosition> resumed_;  // Set until the pass that resumes there has started.
  std::optional<BatchSampler> sampler_;
  std::optional<Prefetcher> prefetcher_;  // Last, because its threads use the other members.
};

// Batches of torch::data::Example<>, made from the rows of two tensors.
detail::BatchSource tensor_source(const at::Tensor& data, const at::Tensor& targets);

}  // namespace ddplaunch
