#include "worker/data/loader.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>

#include <utility>

#include "common/error.h"
#include "common/random.h"
#include "worker/compat/operator_modes.h"
#include "worker/device/device.h"

namespace ddplaunch {
namespace {

struct BatchInTransit {
  BatchInTransit(std::shared_ptr<PendingBatch> its_batch, UploadStream& uploads)
      : batch(std::move(its_batch)), upload(uploads, {}) {}

  std::shared_ptr<PendingBatch> batch;
  Upload upload;
};

}  // namespace

// The iterators of a pass share this. When a loop ends early, its threads must stop reading, as the
// trainer may now change the dataset.
struct LoaderPipeline::Pass {
  explicit Pass(LoaderPipeline* its_loader) : loader(its_loader) {}
  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;
  ~Pass() {
    if (loader != nullptr) loader->stop_reading();
  }

  LoaderPipeline* loader;  // Null once the pass has ended.
  std::shared_ptr<Slice> slice = std::make_shared<Slice>();
  bool was_read = false;
};

LoaderPipeline::LoaderPipeline(World& world, UploadStream& uploads, PhaseTimer& timer,
                               Throughput& throughput, CurrentSlices& slices,
                               std::unique_ptr<BatchSource> source, int workers,
                               std::uint64_t seed_of_loader)
    : world_(world),
      uploads_(uploads),
      timer_(timer),
      throughput_(throughput),
      slices_(slices),
      source_(std::move(source)),
      workers_(workers),
      seed_of_loader_(seed_of_loader) {
  if (workers > 0) OwnGenerators::install();
}

std::int64_t LoaderPipeline::steps_per_epoch() const {
  return source_->count_steps(epoch_is_held_ ? epoch_ : next_epoch());
}

std::int64_t LoaderPipeline::slice_size() {
  const std::shared_ptr<Pass> pass = pass_.lock();
  if (!pass) throw Error("loader.slice_size() has no batch to describe. Call it inside the loop.");
  pass->slice->was_measured = true;
  return static_cast<std::int64_t>(pass->slice->samples);
}

void LoaderPipeline::note_use() {
  used_ = returned_;
  if (const auto pass = pass_.lock()) pass->was_read = true;
}

void LoaderPipeline::stop_reading() {
  source_->cancel_reads();
  prefetcher_.reset();
  source_->end_pass();
}

void LoaderPipeline::end_pass() {
  stop_reading();
  if (const auto pass = std::exchange(pass_, {}).lock()) {
    pass->loader = nullptr;
    pass->slice.reset();
  }
}

std::int64_t LoaderPipeline::epoch_after(std::int64_t held) const {
  return epoch_is_held_ ? held + 1 : next_epoch();
}

void LoaderPipeline::hold_epoch(std::int64_t epoch, std::int64_t total) {
  total_epochs_ = total;
  epoch_ = epoch;
  epoch_has_started_ = false;
  epoch_is_held_ = true;
  end_pass();
}

std::shared_ptr<void> LoaderPipeline::start_pass() {
  timer_.end_set_up();
  const PhaseTimer::Scope scope(timer_, PhaseTimer::kData);
  adopt_thread(uploads_.device());
  end_pass();
  passes_done_ = epoch_is_held_ && epoch_has_started_ ? passes_done_ + 1 : 0;
  if (!epoch_is_held_) epoch_ = next_epoch();
  if (resumed_ && resumed_->epoch != epoch_) resumed_.reset();
  // A checkpoint that was saved in a later pass of this epoch leaves this pass empty.
  if (!resumed_ || !epoch_is_held_ || passes_done_ >= resumed_->passes_done) {
    start_reading(resumed_ ? std::optional(resumed_->in_epoch) : std::nullopt);
    resumed_.reset();
  }
  epoch_has_started_ = true;
  const auto pass = std::make_shared<Pass>(this);
  slices_.add_pass(pass->slice);
  pass_ = pass;
  return pass;
}

void LoaderPipeline::start_reading(const std::optional<EpochPosition>& resumed) {
  used_ = returned_ = source_->start_pass({epoch_, passes_done_}, resumed);
  // The default generator's seed is this rank's own, and a checkpoint restores it.
  std::uint64_t seed = at::globalContext().defaultGenerator(c10::kCPU).current_seed();
  for (const std::int64_t part :
       {std::int64_t{world_.mesh().data().rank()}, epoch_, passes_done_}) {
    seed = derive_seed(seed, static_cast<std::uint64_t>(part));
  }
  prefetcher_.emplace(workers_, [this, seed = derive_seed(seed, seed_of_loader_)] {
    std::shared_ptr<PendingBatch> batch = source_->plan_next();
    return batch ? read_and_upload(std::move(batch), seed) : nullptr;
  });
}

Prefetcher::Task LoaderPipeline::read_and_upload(std::shared_ptr<PendingBatch> batch,
                                                 std::uint64_t seed_of_pass) const {
  return [this, batch = std::move(batch), seed_of_pass,
          trainers_stream = uploads_.current_stream()](std::size_t thread) {
    adopt_thread(uploads_.device());
    // A dataset that is on the device must be read after the work that has filled it.
    const c10::OptionalStreamGuard same_stream(trainers_stream);
    // With the default generator, the threads' timing would decide who gets which numbers.
    std::optional<OwnGenerators> generators;
    if (workers_ > 0) generators.emplace(derive_seed(seed_of_pass, batch->id()));
    auto sent = std::make_shared<BatchInTransit>(batch, uploads_);
    batch->read(thread, sent->upload);
    return sent;
  };
}

detail::AnyBatch LoaderPipeline::next() {
  RECORD_USER_SCOPE("the loader's next batch");
  const PhaseTimer::Scope scope(timer_, PhaseTimer::kData);
  adopt_thread(uploads_.device());
  const std::shared_ptr<Pass> pass = pass_.lock();
  if (pass && std::exchange(pass->was_read, false)) pass->slice->require_noticed();
  slices_.latest.reset();
  while (true) {
    world_.heartbeat();
    const auto arrived =
        std::static_pointer_cast<BatchInTransit>(prefetcher_ ? prefetcher_->next() : nullptr);
    std::optional<ReadBatch> read =
        arrived ? arrived->batch->finish(arrived->upload) : std::nullopt;
    if (!read) {
      end_pass();
      return nullptr;
    }
    if (!read->batch) continue;
    slices_.latest = *pass->slice = read->slice;
    returned_ = read->after;
    throughput_.on_batch({.epoch = epoch_,
                          .epochs = epoch_is_held_ ? std::optional(total_epochs_) : std::nullopt,
                          .epoch_done = read->epoch_done,
                          .samples = read->slice.global_samples});
    arrived->upload.finish();
    return std::move(read->batch);
  }
}

LoaderPosition LoaderPipeline::position() const {
  if (resumed_ && resumed_->epoch == epoch_) return *resumed_;
  if (pass_.expired()) return {.epoch = next_epoch(), .in_epoch = source_->start_of_epoch()};
  return {epoch_, passes_done_, used_};
}

// A trainer may restore in the middle of its loop, to go back. The current pass then ends.
void LoaderPipeline::resume_at(const LoaderPosition& position) {
  end_pass();
  epoch_ = position.epoch;
  epoch_has_started_ = false;
  epoch_is_held_ = false;
  resumed_ = position;
}

}  // namespace ddplaunch
