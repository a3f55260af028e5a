#include "worker/data/stream_source.h"

#include <ddplaunch/failure.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/error.h"
#include "common/log.h"
#include "worker/comm/collectives.h"
#include "worker/compat/operator_modes.h"
#include "worker/data/batch_sampler.h"
#include "worker/data/permutation.h"

namespace ddplaunch {
namespace {

// A sum of the lengths cannot overflow.
constexpr std::int64_t kMaxShardLength = std::int64_t{1} << 40U;

// Of the names alone, so that the shards may move to another folder.
std::uint64_t digest_of_names(const std::vector<std::string>& paths) {
  std::uint64_t digest = paths.size();
  for (const std::string& path : paths) {
    for (const char letter : std::filesystem::path(path).filename().string() + '/') {
      digest = hash_pair(digest, static_cast<unsigned char>(letter));
    }
  }
  return digest;
}

void require_valid_stream(const detail::Shards& shards, const LoaderOptions& options,
                          const StreamOptions& streaming) {
  if (shards.paths.empty()) {
    throw Error(kExitUsage, "the loader's stream has no shards. Check where they were listed.");
  }
  if (streaming.shuffle_buffer < 0) {
    throw Error(kExitUsage, "the stream's shuffle_buffer is {}. It must be 0 or more.",
                streaming.shuffle_buffer);
  }
  const std::int64_t most =
      shards.length ? options.global_batch_size
                    : std::min<std::int64_t>(options.global_batch_size, std::ssize(shards.paths));
  if (streaming.partitions < 0 || streaming.partitions > most) {
    throw Error(kExitUsage,
                "the stream has {} partitions, but each needs a row of the batch{}. Give it 1 to "
                "{}, or 0 for the default.",
                streaming.partitions, shards.length ? "" : " and a shard", most);
  }
}

void warn_of_repeated_reading(const StreamLayout& layout, int world_size, bool has_lengths) {
  if (2 * layout.partitions > world_size) return;
  log_warning(fmt::format(
      "the stream has {} partition{} for {} ranks, so several ranks read the same shards. Set "
      "StreamOptions::partitions to a multiple of the world size{}.",
      layout.partitions, layout.partitions == 1 ? "" : "s", world_size,
      has_lengths ? "" : ", and write at least that many shards"));
}

}  // namespace

class StreamSource::Pending final : public PendingBatch {
 public:
  Pending(StreamSource& source, std::int64_t step) : source_(source), step_(step) {}

  std::uint64_t id() const override { return static_cast<std::uint64_t>(step_); }

  void read(std::size_t /*thread*/, detail::Placer& placer) override {
    own_ = make_stream_batch(source_.dataset_, source_.pass_->read(step_),
                             hash_pair(source_.seed_of_samples_, id()),
                             source_.streaming_.skip_damaged, placer);
  }

  std::optional<ReadBatch> finish(detail::Placer& placer) override {
    std::optional<ReadBatch> read = source_.agree_on_step(own_);
    if (!read || read->slice.global_samples == 0 || read->batch) return read;
    const auto& spare = source_.spare_samples();
    read->slice.is_dummy = source_.options_.dummy_batches;
    read->batch = read->slice.is_dummy ? source_.dataset_.make_batch(spare, placer)
                                       : source_.dataset_.make_empty_batch(spare[0], placer);
    return read;
  }

 private:
  StreamSource& source_;
  std::int64_t step_;
  StreamBatch own_;
};

StreamSource::StreamSource(World& world, detail::StreamDataset dataset,
                           const LoaderOptions& options, const StreamOptions& streaming,
                           std::uint64_t seed)
    : world_(world),
      dataset_(std::move(dataset)),
      options_(options),
      streaming_(streaming),
      digest_(hash_pair(digest_of_names(dataset_.shards.paths), options.shuffle ? 1 : 0)),
      saved_{seed, {}, {}} {
  const detail::Shards& shards = dataset_.shards;
  require_valid_batch_size(options.global_batch_size, group_.size());
  require_valid_workers(options.workers);
  require_valid_stream(shards, options, streaming);
  require_same_as_main(
      world_.group(),
      {fmt::format("{} shards of {} length", shards.paths.size(),
                   shards.length ? "known" : "unknown"),
       fmt::format("global_batch_size = {}", options.global_batch_size),
       fmt::format("drop_last = {}", options.drop_last),
       fmt::format("shuffle = {}, with the seed {}", options.shuffle, seed),
       fmt::format("shuffle_buffer = {}", streaming.shuffle_buffer),
       fmt::format("partitions = {}", streaming.partitions),
       fmt::format("skip_damaged = {}", streaming.skip_damaged),
       fmt::format("shards whose names, in their order, have the digest {:x}", digest_)},
      "the loader", "Give every rank all shards, sorted, and the same options.");
  if (shards.length) measure_shards();
  layout_ = choose_layout();
  if (group_.is_main()) warn_of_repeated_reading(layout_, group_.size(), !!shards.length);
  OwnGenerators::install();
}

// Each rank measures a part of the shards, as that may open them.
void StreamSource::measure_shards() {
  const detail::Shards& shards = dataset_.shards;
  measured_lengths_.resize(shards.paths.size());
  StreamTrouble trouble;
  const auto ranks = static_cast<std::size_t>(group_.size());
  try {
    for (auto shard = static_cast<std::size_t>(group_.rank()); shard < shards.paths.size();
         shard += ranks) {
      world_.heartbeat();
      try {
        const std::int64_t length = shards.length(shards.paths[shard]);
        if (length < 0 || length > kMaxShardLength) {
          throw PermanentFailure(fmt::format("its length is given as {} samples", length));
        }
        measured_lengths_[shard] = length;
      } catch (const std::exception&) {
        trouble.damage[shard] = skip_or_throw(shards.paths[shard], streaming_.skip_damaged);
      }
    }
  } catch (...) {
    trouble.failure = std::current_exception();
  }
  trouble = share_trouble(group_, trouble);
  note_trouble(trouble);
  unmeasured_shards_ = saved_.skipped_shards;
  all_reduce(group_, measured_lengths_, Op::kSum, "the lengths of a stream's shards");
  saved_.lengths = measured_lengths_;
}

StreamLayout StreamSource::choose_layout() const {
  const detail::Shards& shards = dataset_.shards;
  StreamLayout layout{.batch_size = static_cast<std::size_t>(options_.global_batch_size)};
  layout.partitions =
      streaming_.partitions > 0
          ? streaming_.partitions
          : choose_partitions(layout.batch_size,
                              shards.length ? std::nullopt : std::optional(shards.paths.size()));
  if (options_.shuffle) {
    layout.window = std::max<std::int64_t>(1, streaming_.shuffle_buffer / layout.partitions);
  }
  return layout;
}

void StreamSource::note_trouble(const StreamTrouble& trouble) {
  for (const auto& [shard, reason] : trouble.damage) {
    if (saved_.skipped_shards.insert(shard).second && group_.is_main()) {
      log_warning(reason + " The loader skips the rest of this shard.");
    }
  }
  if (!trouble.skipped_sample.empty() && !std::exchange(has_warned_of_samples_, true) &&
      group_.is_main()) {
    log_warning(trouble.skipped_sample +
                " The loader skips this sample, and counts further ones in loader.skipped().");
  }
}

std::int64_t StreamSource::known_samples() const {
  return std::accumulate(saved_.lengths.begin(), saved_.lengths.end(), std::int64_t{0});
}

std::int64_t StreamSource::count_steps(std::int64_t /*epoch*/) {
  if (!dataset_.shards.length) {
    throw Error(
        "loader.size() is unknown, because the stream does not know its shards' lengths. Give it "
        "the lengths, or set the number of steps yourself.");
  }
  const std::int64_t batch_size = options_.global_batch_size;
  return (known_samples() + (options_.drop_last ? 0 : batch_size - 1)) / batch_size;
}

EpochPosition StreamSource::start_of_epoch() const {
  return {.samples = dataset_.shards.paths.size(),
          .order_digest = digest_,
          .stream = std::make_shared<StreamPosition>(
              StreamPosition{.layout = layout_,
                             .cursors = std::vector<PartitionCursor>(layout_.partitions),
                             .skipped_samples = skipped_samples_})};
}

Skipped StreamSource::skipped() const {
  return {.shards = std::ssize(saved_.skipped_shards), .samples = skipped_samples_};
}

EpochPosition StreamSource::start_pass(const PassInfo& pass,
                                       const std::optional<EpochPosition>& resumed) {
  if (resumed && resumed->stream->steps_done > 0) {
    position_ = *resumed;
  } else {
    position_ = start_of_epoch();
    saved_.lengths = measured_lengths_;
  }
  const StreamPosition& start = *position_.stream;
  const std::uint64_t seed = hash_pair(saved_.seed, static_cast<std::uint64_t>(pass.epoch));
  const std::size_t shards = position_.samples;
  const auto order = options_.shuffle ? shuffled_indices(shards, seed) : listed_order(shards);
  StreamPass::Plan plan{.layout = start.layout,
                        .segments = dataset_.shards.length
                                        ? cut_shards(start.layout, order, saved_.lengths)
                                        : deal_shards(start.layout, order),
                        .cursors = start.cursors,
                        .first_step = start.steps_done,
                        .seed = seed,
                        .skip_damaged = streaming_.skip_damaged};
  pass_ =
      std::make_unique<StreamPass>(dataset_.shards, std::move(plan), group_.rank(), group_.size());
  samples_in_pass_ = known_samples();
  next_step_ = start.steps_done;
  seed_of_samples_ = pass.seed_of_samples(saved_.seed);
  return position_;
}

std::shared_ptr<PendingBatch> StreamSource::plan_next() {
  return std::make_shared<Pending>(*this, next_step_++);
}

void StreamSource::cancel_reads() {
  if (pass_) pass_->cancel();
}

std::optional<ReadBatch> StreamSource::agree_on_step(StreamBatch& own) {
  StreamPosition after = *position_.stream;
  const StreamTotals totals =
      sum_stream_step(group_, *pass_, after.layout.partitions, own, has_warned_of_samples_);
  note_trouble(totals.trouble);
  if (totals.rows < (options_.drop_last ? options_.global_batch_size : 1)) {
    if (position_.samples_done > 0) return std::nullopt;
    if (totals.rows > 0 && dataset_.shards.length) {
      require_a_full_batch(static_cast<std::size_t>(totals.rows), options_);
    }
    throw Error(kExitUsage, "the loader's stream has given no {} in a whole epoch. {}",
                totals.rows > 0 ? "full batch" : "samples",
                totals.rows > 0 ? "Turn drop_last off, or write shards of more even lengths."
                                : "Check its shards, and any warnings about them.");
  }
  ++after.steps_done;
  after.cursors = totals.cursors;
  after.skipped_samples = skipped_samples_ += totals.rows - totals.samples;
  position_.samples_done += totals.samples;
  position_.stream = std::make_shared<StreamPosition>(std::move(after));
  return ReadBatch{.batch = std::move(own.batch),
                   .slice = {.samples = static_cast<std::size_t>(own.samples),
                             .global_samples = static_cast<std::size_t>(totals.samples)},
                   .after = position_,
                   .epoch_done = estimate_epoch_done()};
}

double StreamSource::estimate_epoch_done() const {
  if (samples_in_pass_ > 0) {
    return static_cast<double>(position_.samples_done) / static_cast<double>(samples_in_pass_);
  }
  std::int64_t shards_done = 0;
  for (const PartitionCursor& cursor : position_.stream->cursors) shards_done += cursor.segment;
  return static_cast<double>(shards_done) / static_cast<double>(position_.samples);
}

const std::vector<detail::AnySample>& StreamSource::spare_samples() {
  if (spare_samples_.empty()) {
    spare_samples_ =
        first_samples_of(dataset_.shards, dummy_batch_size(layout_.batch_size, group_.size()));
  }
  return spare_samples_;
}

std::string StreamSource::why_unresumable(const EpochPosition& position, const Saved& saved) const {
  const StreamPosition& stream = *position.stream;
  if (stream.steps_done == 0) return "";
  if (position.order_digest != digest_) {
    return fmt::format(
        "its {} shards had other names, another order or another `shuffle` than the {} here",
        position.samples, dataset_.shards.paths.size());
  }
  if (stream.layout.batch_size != layout_.batch_size) {
    return fmt::format("its global batch size was {} and is {} here", stream.layout.batch_size,
                       layout_.batch_size);
  }
  if (saved.lengths.size() != measured_lengths_.size()) {
    return fmt::format("its shards' lengths were {}known", saved.lengths.empty() ? "un" : "");
  }
  for (std::size_t shard = 0; shard < saved.lengths.size(); ++shard) {
    // A shard that only one of the two runs could measure keeps its old length for this epoch.
    if (saved.lengths[shard] != measured_lengths_[shard] && !unmeasured_shards_.contains(shard) &&
        !saved.skipped_shards.contains(shard)) {
      return fmt::format("{} had {} samples and has {} here", dataset_.shards.paths[shard],
                         saved.lengths[shard], measured_lengths_[shard]);
    }
  }
  return "";
}

void StreamSource::restore(const EpochPosition& position, Saved saved) {
  // The numbers of the skipped shards mean nothing in another list.
  if (position.order_digest != digest_) saved.skipped_shards.clear();
  saved.skipped_shards.insert(unmeasured_shards_.begin(), unmeasured_shards_.end());
  if (position.stream->steps_done == 0) saved.lengths = measured_lengths_;
  saved_ = std::move(saved);
  skipped_samples_ = position.stream->skipped_samples;
}

}  // namespace ddplaunch
