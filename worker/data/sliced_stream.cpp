#include "worker/data/sliced_stream.h"

#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>

#include <optional>
#include <utility>
#include <vector>

#include "worker/comm/collectives.h"
#include "worker/data/prefetcher.h"
#include "worker/data/sample_order.h"
#include "worker/device/device.h"

namespace ddplaunch {
namespace {

constexpr int kMaxWorkers = 256;

struct BatchInTransit {
  BatchInTransit(UploadLane& lane, Slicing cut) : upload(lane, std::move(cut)) {}

  detail::AnyBatch batch;
  Upload upload;
};

class SlicedStream final : public ResumableStream {
 public:
  SlicedStream(Group& group, UploadLane& lane, Meters& meters, const Batching& batching,
               const detail::BatchSource& source, int workers)
      : group_(group), lane_(lane), meters_(meters), batching_(batching), prefetch_(workers > 0) {
    for (int reader = 0; reader < std::max(1, workers); ++reader) {
      readers_.push_back(source.open(reader));
    }
  }

  std::int64_t steps_per_epoch() const override {
    return static_cast<std::int64_t>(batching_.steps_per_epoch());
  }

  std::int64_t next_epoch() const override { return epoch_ + (epoch_started_ ? 1 : 0); }

  std::int64_t epoch_after(std::int64_t held) const override {
    return epoch_held_ ? held + 1 : next_epoch();
  }

  void hold_epoch(std::int64_t epoch, std::int64_t total) override {
    total_epochs_ = total;
    epoch_ = epoch;
    epoch_started_ = false;
    epoch_held_ = true;
    pass_.reset();
  }

  void release_epoch() override { epoch_held_ = false; }

  std::shared_ptr<void> start_pass() override {
    meters_.time.end_set_up();
    const TimeSheet::Entry entry(meters_.time, TimeSheet::kData);
    adopt_thread(lane_.device());
    prefetcher_.reset();
    order_.reset();  // First, so that there is only ever one index.
    passes_done_ = epoch_held_ && epoch_started_ ? passes_done_ + 1 : 0;
    if (!epoch_held_) epoch_ = next_epoch();
    epoch_started_ = true;
    skipped_ = samples_to_skip();
    order_ = std::make_unique<SampleOrder>(batching_, epoch_, skipped_);
    step_ = steps_used_ = 0;
    if (prefetch_) start_prefetching();
    const auto pass = std::make_shared<char>();
    pass_ = pass;
    return pass;
  }

  detail::AnyBatch next() override {
    if (step_ == batching_.steps_per_epoch(skipped_)) {
      pass_.reset();
      return nullptr;
    }
    RECORD_USER_SCOPE("the loader's next batch");
    const TimeSheet::Entry entry(meters_.time, TimeSheet::kData);
    adopt_thread(lane_.device());
    group_.note_progress();
    const std::size_t step = step_++;
    meters_.pace.note_batch(place_of(step));
    const auto arrived = prefetcher_ ? std::static_pointer_cast<BatchInTransit>(prefetcher_->next())
                                     : fetch(0, step);
    arrived->upload.hand_over();
    return std::move(arrived->batch);
  }

  void note_use() override { steps_used_ = step_; }

  const Batching& batching() const override { return batching_; }

  StreamPosition position() const override {
    if (resumed_ && resumed_->epoch == epoch_) return *resumed_;
    if (pass_.expired()) return {.epoch = next_epoch()};
    const std::size_t done = skipped_ + steps_used_ * batching_.global_batch_size;
    return {.epoch = epoch_,
            .passes_done = passes_done_,
            .samples_done = static_cast<std::int64_t>(std::min(done, batching_.samples))};
  }

  void resume_at(const StreamPosition& position,
                 std::optional<std::uint64_t> shuffle_seed) override {
    // A trainer may restore in mid-loop, to go back. Its pass then ends.
    prefetcher_.reset();
    step_ = batching_.steps_per_epoch(skipped_);
    pass_.reset();
    batching_.shuffle_seed = shuffle_seed;
    epoch_ = position.epoch;
    epoch_started_ = false;
    epoch_held_ = false;
    resumed_ = position;
  }

 private:
  BatchPlace place_of(std::size_t step) const {
    const std::size_t size = batching_.global_batch_size;
    const std::size_t first = skipped_ + step * size;
    const std::size_t end =
        std::min(batching_.samples, skipped_ + batching_.steps_per_epoch(skipped_) * size);
    const std::size_t samples = std::min(size, end - first);
    return {.epoch = epoch_,
            .epochs = epoch_held_ ? std::optional(total_epochs_) : std::nullopt,
            .epoch_done = static_cast<double>(first + samples) / static_cast<double>(end),
            .samples = samples};
  }

  std::size_t samples_to_skip() {
    const auto resumed = std::exchange(resumed_, std::nullopt);
    if (!resumed || resumed->epoch != epoch_) return 0;
    if (!epoch_held_ || passes_done_ >= resumed->passes_done) {
      return static_cast<std::size_t>(resumed->samples_done);
    }
    resumed_ = resumed;  // It is for a later pass.
    return batching_.samples;
  }

  void start_prefetching() {
    prefetcher_.emplace(
        batching_.steps_per_epoch(skipped_), readers_.size(),
        [this, trainers = lane_.current_stream()](std::size_t reader, std::size_t step) {
          adopt_thread(lane_.device());
          // So that a dataset on the device is read after what has filled it.
          const c10::OptionalStreamGuard same_stream(trainers);
          return fetch(reader, step);
        });
  }

  std::shared_ptr<BatchInTransit> fetch(std::size_t reader, std::size_t step) const {
    const auto samples = order_->slice(step, group_.rank(), group_.size());
    Slicing cut;
    if (samples.empty()) cut.keep = [](std::int64_t /*samples*/) { return detail::Rows{}; };
    auto sent = std::make_shared<BatchInTransit>(lane_, std::move(cut));
    sent->batch = readers_[reader]({samples.data(), samples.size()}, sent->upload);
    return sent;
  }

  Group& group_;
  UploadLane& lane_;
  Meters& meters_;
  Batching batching_;
  bool prefetch_;
  std::vector<detail::Fetch> readers_;
  std::int64_t epoch_ = 0;
  bool epoch_started_ = false;
  bool epoch_held_ = false;
  std::int64_t total_epochs_ = 0;
  std::int64_t passes_done_ = 0;
  std::weak_ptr<void> pass_;  // Alive while a loop is in the middle of one.
  std::size_t skipped_ = 0;
  std::size_t step_ = 0;
  std::size_t steps_used_ = 0;
  std::optional<StreamPosition> resumed_;  // Until the pass that takes it up.
  std::unique_ptr<SampleOrder> order_;
  std::optional<Prefetcher> prefetcher_;  // Last, as its threads use the rest.
};

void require_workable(std::size_t samples, const LoaderOptions& options, int world_size) {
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

}  // namespace

std::unique_ptr<detail::BatchStream> open_sliced_stream(Group& group, UploadLane& lane,
                                                        Meters& meters,
                                                        const detail::BatchSource& source,
                                                        const LoaderOptions& options,
                                                        std::uint64_t default_seed) {
  if (!source.samples) {
    throw Error("the dataset's size() is empty, but the loader needs it to share out the samples.");
  }
  require_workable(*source.samples, options, group.size());
  const std::uint64_t seed = options.seed.value_or(default_seed);
  require_same_as_main(
      group,
      {fmt::format("{} samples", *source.samples),
       fmt::format("global_batch_size = {}", options.global_batch_size),
       fmt::format("drop_last = {}", options.drop_last),
       options.shuffle ? fmt::format("a shuffle with seed {}", seed) : "no shuffle"},
      "the loader",
      "Give every rank the whole dataset and the same options; the loader slices it.");
  const Batching batching{.samples = *source.samples,
                          .global_batch_size = static_cast<std::size_t>(options.global_batch_size),
                          .drop_last = options.drop_last,
                          .shuffle_seed = options.shuffle ? std::optional(seed) : std::nullopt};
  return std::make_unique<SlicedStream>(group, lane, meters, batching, source, options.workers);
}

}  // namespace ddplaunch
