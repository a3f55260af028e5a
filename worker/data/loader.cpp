#include "worker/data/loader.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>
#include <ddplaunch/failure.h>

#include <algorithm>
#include <utility>

#include "common/error.h"
#include "common/random.h"
#include "worker/comm/collectives.h"
#include "worker/compat/operator_modes.h"
#include "worker/device/device.h"

namespace ddplaunch {
namespace {

constexpr int kMaxWorkers = 256;

struct BatchInTransit {
  BatchInTransit(const BatchIndices& its_indices, UploadStream& uploads)
      : indices(its_indices), upload(uploads, {}) {}

  BatchIndices indices;
  detail::AnyBatch batch;
  Upload upload;
};

void require_valid(std::size_t samples, const LoaderOptions& options, int world_size) {
  if (options.global_batch_size < world_size) {
    throw Error(kExitUsage,
                "the global batch size is {}, but {} rank{} must share it and each needs a sample. "
                "Raise it to at least {}{}.",
                options.global_batch_size, world_size, world_size == 1 ? "" : "s", world_size,
                world_size > 1 && options.global_batch_size > 0 ? ", or lower --nproc" : "");
  }
  if (samples == 0) {
    throw Error(kExitUsage, "the loader's dataset has no samples. Check where it was read from.");
  }
  if (options.drop_last && std::cmp_less(samples, options.global_batch_size)) {
    throw Error(kExitUsage,
                "the dataset has {} samples and a global batch takes {}, so drop_last leaves no "
                "steps. Lower the batch size, or turn drop_last off.",
                samples, options.global_batch_size);
  }
  if (options.workers < 0 || options.workers > kMaxWorkers) {
    throw Error(kExitUsage, "the loader's workers is {}, but it must be from 0 to {}.",
                options.workers, kMaxWorkers);
  }
}

Batching agree_on_batching(const ProcessGroup& group, std::optional<std::size_t> samples,
                           const LoaderOptions& options, std::uint64_t seed) {
  if (!samples) {
    throw Error("the dataset's size() is empty, but the loader needs it to share out the samples.");
  }
  require_valid(*samples, options, group.size());
  require_same_as_main(
      group,
      {fmt::format("{} samples", *samples),
       fmt::format("global_batch_size = {}", options.global_batch_size),
       fmt::format("drop_last = {}", options.drop_last),
       fmt::format("dummy_batches = {}", options.dummy_batches),
       options.shuffle ? fmt::format("a shuffle with seed {}", seed) : "no shuffle"},
      "the loader",
      "Give every rank the whole dataset and the same options; the loader slices it.");
  return {.samples = *samples,
          .global_batch_size = static_cast<std::size_t>(options.global_batch_size),
          .drop_last = options.drop_last,
          .shuffle_seed = options.shuffle ? std::optional(seed) : std::nullopt,
          .dummy_batches = options.dummy_batches};
}

}  // namespace

// The iterators of a pass share this. When a loop ends early, its threads must stop reading, as the
// trainer may now change the dataset.
struct LoaderPipeline::Pass {
  explicit Pass(LoaderPipeline* its_loader) : loader(its_loader) {}
  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;
  ~Pass() {
    if (loader != nullptr) loader->prefetcher_.reset();
  }

  LoaderPipeline* loader;  // Null once the pass has ended.
  std::shared_ptr<Slice> slice = std::make_shared<Slice>();
  bool was_read = false;
};

LoaderPipeline::LoaderPipeline(World& world, UploadStream& uploads, PhaseTimer& timer,
                               Throughput& throughput, CurrentSlices& slices,
                               const detail::BatchSource& source, const LoaderOptions& options,
                               Seeds seeds)
    : world_(world),
      uploads_(uploads),
      timer_(timer),
      throughput_(throughput),
      slices_(slices),
      count_samples_(source.samples),
      options_(options),
      batching_(agree_on_batching(world.group(), count_samples_(), options,
                                  options.seed.value_or(seeds.of_shuffle))),
      first_samples_(batching_.samples),
      seed_of_loader_(seeds.of_loader) {
  if (options.workers > 0) OwnGenerators::install();
  for (int reader = 0; reader < std::max(1, options.workers); ++reader) {
    readers_.push_back(source.open(reader));
  }
}

std::int64_t LoaderPipeline::steps_per_epoch() const {
  Batching now = batching_;
  if (pass_.expired()) now.samples = count_samples_().value_or(0);
  return static_cast<std::int64_t>(now.steps_per_epoch());
}

std::int64_t LoaderPipeline::slice_size() {
  const std::shared_ptr<Pass> pass = pass_.lock();
  if (!pass) throw Error("loader.slice_size() has no batch to describe. Call it inside the loop.");
  pass->slice->was_measured = true;
  return static_cast<std::int64_t>(pass->slice->samples);
}

void LoaderPipeline::note_use() {
  samples_used_ = samples_returned_;
  if (const auto pass = pass_.lock()) pass->was_read = true;
}

void LoaderPipeline::end_pass() {
  prefetcher_.reset();
  if (const auto pass = std::exchange(pass_, {}).lock()) {
    pass->loader = nullptr;
    pass->slice.reset();
  }
}

// Collective if the size has changed, which it must do on all ranks.
void LoaderPipeline::follow_dataset() {
  if (const auto samples = count_samples_(); samples != batching_.samples) {
    batching_ =
        agree_on_batching(world_.group(), samples, options_, batching_.shuffle_seed.value_or(0));
  }
  if (!resumed_ || resumed_->epoch != epoch_ || resumed_->samples_done == 0) return;
  if (resumed_->samples == batching_.samples) return;
  throw PermanentFailure(fmt::format(
      "the checkpoint is amid an epoch of {} samples, but the dataset now has {}. Give it that "
      "epoch's samples before the loop, as by choosing them from the epoch's number.",
      resumed_->samples, batching_.samples));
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
  follow_dataset();
  epoch_has_started_ = true;
  samples_used_ = samples_returned_ = samples_to_skip();

  const ProcessGroup& group = world_.group();
  BatchSampler& sampler =
      sampler_.emplace(batching_, epoch_, samples_used_, group.rank(), group.size());
  // The default generator's seed is this rank's own, and a checkpoint restores it.
  std::uint64_t seed = at::globalContext().defaultGenerator(c10::kCPU).current_seed();
  for (const std::int64_t part : {std::int64_t{group.rank()}, epoch_, passes_done_}) {
    seed = derive_seed(seed, static_cast<std::uint64_t>(part));
  }
  prefetcher_.emplace(options_.workers,
                      [this, &sampler, seed = derive_seed(seed, seed_of_loader_)] {
                        const std::optional<BatchIndices> indices = sampler.next();
                        return indices ? read_and_upload(*indices, seed) : nullptr;
                      });
  const auto pass = std::make_shared<Pass>(this);
  slices_.add_pass(pass->slice);
  pass_ = pass;
  return pass;
}

Prefetcher::Task LoaderPipeline::read_and_upload(const BatchIndices& indices,
                                                 std::uint64_t seed_of_pass) const {
  return [this, indices, seed_of_pass,
          trainers_stream = uploads_.current_stream()](std::size_t thread) {
    adopt_thread(uploads_.device());
    // A dataset that is on the device must be read after the work that has filled it.
    const c10::OptionalStreamGuard same_stream(trainers_stream);
    // With the default generator, the threads' timing would decide who gets which numbers.
    std::optional<OwnGenerators> generators;
    if (options_.workers > 0) generators.emplace(derive_seed(seed_of_pass, indices.samples_done));
    auto sent = std::make_shared<BatchInTransit>(indices, uploads_);
    sent->batch = readers_[thread]({indices.own.data(), indices.own.size()}, sent->upload);
    return sent;
  };
}

detail::AnyBatch LoaderPipeline::next() {
  RECORD_USER_SCOPE("the loader's next batch");
  const PhaseTimer::Scope scope(timer_, PhaseTimer::kData);
  adopt_thread(uploads_.device());
  world_.heartbeat();
  const std::shared_ptr<Pass> pass = pass_.lock();
  if (pass && std::exchange(pass->was_read, false)) pass->slice->require_noticed();
  slices_.latest.reset();
  const auto arrived =
      std::static_pointer_cast<BatchInTransit>(prefetcher_ ? prefetcher_->next() : nullptr);
  if (!arrived) {
    end_pass();
    return nullptr;
  }
  const BatchIndices& indices = arrived->indices;
  slices_.latest = *pass->slice = {.samples = indices.is_dummy ? 0 : indices.own.size(),
                                   .global_samples = indices.global_size,
                                   .is_dummy = indices.is_dummy};
  samples_returned_ = arrived->indices.samples_done;
  throughput_.on_batch({.epoch = epoch_,
                        .epochs = epoch_is_held_ ? std::optional(total_epochs_) : std::nullopt,
                        .epoch_done = arrived->indices.epoch_done,
                        .samples = arrived->indices.global_size});
  arrived->upload.finish();
  return std::move(arrived->batch);
}

LoaderPosition LoaderPipeline::position() const {
  if (resumed_ && resumed_->epoch == epoch_) return *resumed_;
  if (pass_.expired()) return {.epoch = next_epoch(), .samples = batching_.samples};
  return {epoch_, passes_done_, static_cast<std::int64_t>(samples_used_), batching_.samples};
}

// A trainer may restore in the middle of its loop, to go back. The current pass then ends.
void LoaderPipeline::resume_at(const LoaderPosition& position,
                               std::optional<std::uint64_t> shuffle_seed) {
  end_pass();
  batching_.shuffle_seed = shuffle_seed;
  epoch_ = position.epoch;
  epoch_has_started_ = false;
  epoch_is_held_ = false;
  resumed_ = position;
}

std::size_t LoaderPipeline::samples_to_skip() {
  const auto resumed = std::exchange(resumed_, std::nullopt);
  if (!resumed || resumed->epoch != epoch_) return 0;
  if (!epoch_is_held_ || passes_done_ >= resumed->passes_done) {
    return static_cast<std::size_t>(resumed->samples_done);
  }
  resumed_ = resumed;  // The checkpoint was saved in a later pass, so this one is skipped.
  return batching_.samples;
}

}  // namespace ddplaunch
