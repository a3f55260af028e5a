#include "worker/data/loader.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>
#include <ddplaunch/detail/batch.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "common/error.h"
#include "worker/comm/collectives.h"
#include "worker/device/device.h"

namespace ddplaunch {
namespace {

constexpr int kMaxWorkers = 256;

struct BatchInTransit {
  BatchInTransit(const BatchIndices& its_indices, UploadStream& uploads, Slicing slicing)
      : indices(its_indices), upload(uploads, std::move(slicing)) {}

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
       options.shuffle ? fmt::format("a shuffle with seed {}", seed) : "no shuffle"},
      "the loader",
      "Give every rank the whole dataset and the same options; the loader slices it.");
  return {.samples = *samples,
          .global_batch_size = static_cast<std::size_t>(options.global_batch_size),
          .drop_last = options.drop_last,
          .shuffle_seed = options.shuffle ? std::optional(seed) : std::nullopt};
}

}  // namespace

LoaderPipeline::LoaderPipeline(World& world, UploadStream& uploads, PhaseTimer& timer,
                               Throughput& throughput, const detail::BatchSource& source,
                               const LoaderOptions& options, std::uint64_t default_seed)
    : world_(world),
      uploads_(uploads),
      timer_(timer),
      throughput_(throughput),
      batching_(agree_on_batching(world.group(), source.samples, options,
                                  options.seed.value_or(default_seed))),
      threads_(static_cast<std::size_t>(options.workers)) {
  for (int reader = 0; reader < std::max(1, options.workers); ++reader) {
    readers_.push_back(source.open(reader));
  }
}

std::int64_t LoaderPipeline::steps_per_epoch() const {
  return static_cast<std::int64_t>(batching_.steps_per_epoch());
}

std::int64_t LoaderPipeline::epoch_after(std::int64_t held) const {
  return epoch_is_held_ ? held + 1 : next_epoch();
}

void LoaderPipeline::hold_epoch(std::int64_t epoch, std::int64_t total) {
  total_epochs_ = total;
  epoch_ = epoch;
  epoch_has_started_ = false;
  epoch_is_held_ = true;
  pass_.reset();
}

std::shared_ptr<void> LoaderPipeline::start_pass() {
  timer_.end_set_up();
  const PhaseTimer::Scope scope(timer_, PhaseTimer::kData);
  adopt_thread(uploads_.device());
  prefetcher_.reset();
  passes_done_ = epoch_is_held_ && epoch_has_started_ ? passes_done_ + 1 : 0;
  if (!epoch_is_held_) epoch_ = next_epoch();
  epoch_has_started_ = true;
  samples_used_ = samples_returned_ = samples_to_skip();

  const ProcessGroup& group = world_.group();
  BatchSampler& sampler =
      sampler_.emplace(batching_, epoch_, samples_used_, group.rank(), group.size());
  prefetcher_.emplace(threads_, [this, &sampler] {
    const std::optional<BatchIndices> indices = sampler.next();
    return indices ? read_and_upload(*indices) : nullptr;
  });
  const auto pass = std::make_shared<char>();
  pass_ = pass;
  return pass;
}

Prefetcher::Task LoaderPipeline::read_and_upload(const BatchIndices& indices) const {
  return [this, indices, trainers_stream = uploads_.current_stream()](std::size_t thread) {
    adopt_thread(uploads_.device());
    // A dataset that is on the device must be read after the work that has filled it.
    const c10::OptionalStreamGuard same_stream(trainers_stream);
    Slicing slicing;
    if (indices.own.empty()) slicing.keep = [](std::int64_t /*rows*/) { return detail::Rows{}; };
    auto sent = std::make_shared<BatchInTransit>(indices, uploads_, std::move(slicing));
    sent->batch = readers_[thread]({indices.own.data(), indices.own.size()}, sent->upload);
    return sent;
  };
}

detail::AnyBatch LoaderPipeline::next() {
  RECORD_USER_SCOPE("the loader's next batch");
  const PhaseTimer::Scope scope(timer_, PhaseTimer::kData);
  adopt_thread(uploads_.device());
  world_.heartbeat();
  const auto arrived =
      std::static_pointer_cast<BatchInTransit>(prefetcher_ ? prefetcher_->next() : nullptr);
  if (!arrived) {
    prefetcher_.reset();
    pass_.reset();
    return nullptr;
  }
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
  if (pass_.expired()) return {.epoch = next_epoch()};
  return {epoch_, passes_done_, static_cast<std::int64_t>(samples_used_)};
}

// A trainer may restore in the middle of its loop, to go back. The current pass then ends.
void LoaderPipeline::resume_at(const LoaderPosition& position,
                               std::optional<std::uint64_t> shuffle_seed) {
  prefetcher_.reset();
  pass_.reset();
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

detail::BatchSource tensor_source(const at::Tensor& data, const at::Tensor& targets) {
  if (!data.defined() || !targets.defined() || data.dim() == 0 || targets.dim() == 0 ||
      data.size(0) != targets.size(0)) {
    throw Error(
        "the loader's data has shape {} and its targets {}. Both need one sample in each row of "
        "dimension 0.",
        data.sizes().vec(), targets.sizes().vec());
  }
  const auto fetch = [data, targets](c10::ArrayRef<std::size_t> samples, detail::Placer& placer) {
    const at::Tensor rows = at::tensor(std::vector<std::int64_t>(samples.begin(), samples.end()));
    const auto take = [&](const at::Tensor& all) {
      return all.index_select(0, rows.to(all.device()));
    };
    auto batch = std::make_shared<torch::data::Example<>>(take(data), take(targets));
    detail::place(*batch, placer);
    return batch;
  };
  return {.samples = data.size(0),
          .open = [fetch](int /*reader*/) { return detail::Fetch(fetch); }};
}

at::Tensor detail::stack_samples(const std::vector<at::Tensor>& samples) {
  for (const at::Tensor& sample : samples) {
    if (sample.sizes() == samples[0].sizes()) continue;
    throw Error(
        "the loader cannot stack samples of shapes {} and {}. Pad them in the dataset, or collate "
        "them yourself with dataset.map(...).",
        samples[0].sizes().vec(), sample.sizes().vec());
  }
  return at::stack(samples);
}

}  // namespace ddplaunch
