#include "worker/data/indexed_source.h"

#include <ddplaunch/failure.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "common/error.h"
#include "worker/comm/collectives.h"
#include "worker/compat/operator_modes.h"
#include "worker/data/permutation.h"

namespace ddplaunch {
namespace {

void require_valid_sampling(const detail::IndexedDataset& dataset, const LoaderOptions& options,
                            const SamplingOptions& sampling, int world_size) {
  if (!sampling.token_budget || options.global_batch_size != 0) {
    require_valid_batch_size(options.global_batch_size, world_size);
  }
  require_valid_workers(options.workers);
  if (sampling.token_budget) require_valid(*sampling.token_budget);
  if (sampling.token_budget && options.drop_last) {
    throw Error(kExitUsage,
                "the loader has a token budget and drop_last, but no batch of a token budget is "
                "fuller than another. Turn drop_last off.");
  }
  if (sampling.generator_per_sample && !dataset.takes_seeds) {
    throw Error(kExitUsage,
                "generator_per_sample needs a dataset that reads one sample at a time, and this "
                "one reads whole batches. Derive it from torch::data::Dataset, and collate with "
                "map().");
  }
}

// A sampler may call torch::randperm, which must then give the same numbers on all ranks.
Sampler with_shared_generator(Sampler sampler) {
  if (!sampler) return nullptr;
  return [sampler = std::move(sampler)](const Epoch& epoch) {
    const OwnGenerators generators(epoch.seed);
    return sampler(epoch);
  };
}

}  // namespace

class IndexedSource::Pending final : public PendingBatch {
 public:
  Pending(const IndexedSource& source, BatchIndices indices)
      : source_(source), indices_(std::move(indices)) {}

  std::uint64_t id() const override { return indices_.samples_done; }

  void read(std::size_t thread, detail::Placer& placer) override {
    std::vector<std::uint64_t> seeds;
    if (source_.batching_.sampling.generator_per_sample) {
      for (std::size_t row = 0; row < indices_.own.size(); ++row) {
        seeds.push_back(hash_pair(source_.seed_of_samples_, indices_.own_position + row));
      }
    }
    batch_ = source_.readers_[thread](indices_.own, seeds, placer);
  }

  std::optional<ReadBatch> finish(detail::Placer& /*placer*/) override {
    EpochPosition after = source_.start_;
    after.samples_done = static_cast<std::int64_t>(indices_.samples_done);
    return ReadBatch{.batch = std::move(batch_),
                     .slice = {.samples = indices_.is_dummy ? 0 : indices_.own.size(),
                               .global_samples = indices_.global_size,
                               .is_dummy = indices_.is_dummy},
                     .after = after,
                     .epoch_done = indices_.epoch_done};
  }

 private:
  const IndexedSource& source_;
  BatchIndices indices_;
  detail::AnyBatch batch_;
};

IndexedSource::IndexedSource(const DeviceMesh& mesh, const detail::IndexedDataset& dataset,
                             const LoaderOptions& options, const SamplingOptions& sampling,
                             std::uint64_t seed)
    : world_(mesh.world()),
      group_(mesh.data()),
      dataset_(dataset),
      options_(options),
      batching_{.global_batch_size = options.global_batch_size == 0
                                         ? std::numeric_limits<std::size_t>::max()
                                         : static_cast<std::size_t>(options.global_batch_size),
                .drop_last = options.drop_last,
                .shuffle = options.shuffle,
                .seed = seed,
                .dummy_batches = options.dummy_batches,
                .sampling = sampling} {
  require_valid_sampling(dataset, options, sampling, group_.size());
  batching_.sampling.sampler = with_shared_generator(sampling.sampler);
  agree_on_size(dataset.samples());
  first_samples_ = batching_.samples;
  for (int reader = 0; reader < std::max(1, options.workers); ++reader) {
    readers_.push_back(dataset.open(reader));
  }
}

bool IndexedSource::uses_seed() const {
  const SamplingOptions& sampling = batching_.sampling;
  return batching_.shuffle || sampling.sampler || sampling.token_budget ||
         sampling.generator_per_sample;
}

void IndexedSource::agree_on_size(std::optional<std::size_t> samples) {
  if (!samples) {
    throw Error("the dataset's size() is empty, but the loader needs it to share out the samples.");
  }
  if (*samples == 0) {
    throw Error(kExitUsage, "the loader's dataset has no samples. Check where it was read from.");
  }
  const SamplingOptions& sampling = batching_.sampling;
  if (!sampling.sampler) require_a_full_batch(*samples, options_);
  require_same_as_main(
      world_,
      {fmt::format("{} samples", *samples),
       fmt::format("global_batch_size = {}", options_.global_batch_size),
       fmt::format("drop_last = {}", options_.drop_last),
       fmt::format("dummy_batches = {}", options_.dummy_batches),
       options_.shuffle ? fmt::format("a shuffle with seed {}", batching_.seed) : "no shuffle",
       uses_seed() ? fmt::format("the seed {}", batching_.seed) : "no seed",
       sampling.sampler ? "a sampler" : "no sampler",
       fmt::format("a budget of {} tokens", sampling.token_budget.value_or(TokenBudget()).tokens),
       fmt::format("files, in their order, with the digest {:x}", dataset_.content_digest)},
      "the loader",
      "Give every rank the whole dataset and the same options; the loader slices it.");
  batching_.samples = *samples;
}

std::optional<std::uint64_t> IndexedSource::agree_on_order(EpochOrder& order) const {
  if (!batching_.sampling.sampler && !batching_.sampling.token_budget) {
    return dataset_.content_digest != 0 ? std::optional(dataset_.content_digest) : std::nullopt;
  }
  const std::uint64_t digest = hash_pair(dataset_.content_digest, order.digest());
  if (differ_between_ranks(world_, {static_cast<std::int64_t>(digest >> 1U)},
                           "the check of a loader's sampler")[0]) {
    throw Error(kExitUsage,
                "the loader's sampler or token budget gives the ranks different orders, so samples "
                "would be lost and repeated. Let it depend only on its Epoch, and on state that is "
                "the same on all ranks.");
  }
  return digest;
}

std::int64_t IndexedSource::count_steps(std::int64_t epoch) {
  if (sampler_) return static_cast<std::int64_t>(order_->steps());
  Batching now = batching_;
  now.samples = dataset_.samples().value_or(0);
  return now.samples == 0 ? 0 : static_cast<std::int64_t>(ddplaunch::count_steps(now, epoch));
}

EpochPosition IndexedSource::start_pass(const PassInfo& pass,
                                        const std::optional<EpochPosition>& resumed) {
  // Collective if the size has changed, which it must do on all ranks.
  if (const auto samples = dataset_.samples(); samples != batching_.samples) agree_on_size(samples);
  const std::int64_t skipped = resumed ? resumed->samples_done : 0;
  if (resumed && skipped > 0 && resumed->samples != batching_.samples) {
    throw PermanentFailure(fmt::format(
        "the checkpoint is amid an epoch of {} samples, but the dataset now has {}. Give it that "
        "epoch's samples before the loop, as by choosing them from the epoch's number.",
        resumed->samples, batching_.samples));
  }
  order_ = std::make_unique<EpochOrder>(batching_, pass.epoch);
  start_ = {skipped, batching_.samples, agree_on_order(*order_)};
  const bool has_sampling = batching_.sampling.sampler || batching_.sampling.token_budget;
  if (resumed && skipped > 0 && (resumed->order_digest || has_sampling) &&
      resumed->order_digest != start_.order_digest) {
    throw PermanentFailure(fmt::format(
        "the checkpoint is {} samples into epoch {}, but that epoch now has another order. Its "
        "sampler, token budget, token files or their sequence length has changed. Finish the epoch "
        "with those of the first run.",
        skipped, pass.epoch));
  }
  sampler_ = std::make_unique<BatchSampler>(*order_, skipped, group_.rank(), group_.size());
  seed_of_samples_ = pass.seed_of_samples(batching_.seed);
  return start_;
}

std::shared_ptr<PendingBatch> IndexedSource::plan_next() {
  std::optional<BatchIndices> indices = sampler_->next();
  return indices ? std::make_shared<Pending>(*this, std::move(*indices)) : nullptr;
}

void IndexedSource::end_pass() {
  sampler_.reset();
  order_.reset();
}

void IndexedSource::restore(std::uint64_t seed, bool always_uses_table) {
  batching_.seed = seed;
  batching_.always_uses_table = always_uses_table;
}

}  // namespace ddplaunch
