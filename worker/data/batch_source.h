#pragma once

#include <ddplaunch/detail/batch_stream.h>
#include <ddplaunch/loader.h>
#include <ddplaunch/options.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "worker/data/current_slices.h"

namespace ddplaunch {

struct StreamPosition;

// A place in an epoch. It is valid at any world size.
struct EpochPosition {
  std::int64_t samples_done = 0;
  std::size_t samples = 0;  // In the dataset. For a stream it counts shards.
  // Of whatever else the order depends on, such as a sampler or the files.
  std::optional<std::uint64_t> order_digest{};
  std::shared_ptr<const StreamPosition> stream{};
};

struct ReadBatch {
  detail::AnyBatch batch;  // Null if all samples of this step were skipped.
  Slice slice;
  EpochPosition after;
  double epoch_done = 0;  // From 0 to 1.
};

// One step's batch, from the moment that it is planned.
class PendingBatch {
 public:
  virtual ~PendingBatch() = default;

  // Differs between the batches of a pass, and is the same in a resumed run.
  virtual std::uint64_t id() const = 0;
  // Runs on one of the loader's threads.
  virtual void read(std::size_t thread, detail::Placer& placer) = 0;
  // Runs on the training thread, batch after batch. Nothing if the pass has ended before this one.
  virtual std::optional<ReadBatch> finish(detail::Placer& placer) = 0;
};

// Where a loader's batches come from: a dataset with random access, or a stream.
class BatchSource {
 public:
  struct PassInfo {
    std::int64_t epoch = 0;
    std::int64_t passes_done = 0;

    // What the generators of the pass's samples derive from.
    std::uint64_t seed_of_samples(std::uint64_t loader_seed) const;
  };

  virtual ~BatchSource() = default;

  // Of the current pass, or else of that epoch.
  virtual std::int64_t count_steps(std::int64_t epoch) = 0;
  virtual EpochPosition start_of_epoch() const = 0;
  virtual Skipped skipped() const { return {}; }

  // Returns where the pass starts. Throws if `resumed` does not fit the data.
  virtual EpochPosition start_pass(const PassInfo& pass,
                                   const std::optional<EpochPosition>& resumed) = 0;
  // Null if the pass is known to end here.
  virtual std::shared_ptr<PendingBatch> plan_next() = 0;
  // Lets every read return that waits for another one.
  virtual void cancel_reads() {}
  // No read runs any more. It may be called outside a pass.
  virtual void end_pass() = 0;
};

// Each of these throws a usage Error.
void require_valid_batch_size(std::int64_t global_batch_size, int world_size);
void require_valid_workers(int workers);
void require_a_full_batch(std::size_t samples, const LoaderOptions& options);

}  // namespace ddplaunch
