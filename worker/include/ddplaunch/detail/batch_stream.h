#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/ArrayRef.h>
#include <ddplaunch/detail/shards.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

namespace ddplaunch {
struct Skipped;
}  // namespace ddplaunch

namespace ddplaunch::detail {

// A batch whose type only the Loader knows.
using AnyBatch = std::shared_ptr<void>;

struct Rows {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

// Cuts the parts of one batch down to this rank's samples, and sends them to its device. The parts
// must stay where they are until the batch has been handed over.
class Placer {
 public:
  virtual ~Placer() = default;

  virtual void place(at::Tensor& tensor) = 0;
  // Which rows to keep of a list that has one entry for each sample.
  virtual Rows rows_to_keep(std::int64_t rows) = 0;
  // The training thread will call `move`. It is for a part whose tensors we cannot see.
  virtual void place_on_arrival(std::function<void(c10::Device)> move) = 0;
};

// Reads these samples, perhaps none, and gives their batch to the placer. `seeds` is empty, or has
// one for each sample's generator.
using Fetch = std::function<AnyBatch(c10::ArrayRef<std::size_t> samples,
                                     c10::ArrayRef<std::uint64_t> seeds, Placer& placer)>;

struct IndexedDataset {
  std::function<std::optional<std::size_t>()> samples;  // Called only while no thread reads.
  // Called once for each thread that will read, counting from 0.
  std::function<Fetch(int reader)> open;
  bool takes_seeds = true;
  std::uint64_t content_digest = 0;  // 0 if the dataset has none.
};

struct StreamDataset {
  Shards shards;
  // Both take decoded samples. An empty batch takes its shapes from `any`.
  std::function<AnyBatch(c10::ArrayRef<AnySample> samples, Placer& placer)> make_batch;
  std::function<AnyBatch(const AnySample& any, Placer& placer)> make_empty_batch;
};

// The part of a Loader that does not depend on the batch's type.
class BatchStream {
 public:
  virtual ~BatchStream() = default;

  virtual std::int64_t steps_per_epoch() const = 0;
  virtual std::int64_t slice_size() = 0;
  virtual Skipped skipped() const = 0;

  // The first epoch that has not been started.
  virtual std::int64_t next_epoch() const = 0;
  // The epoch after `held`, unless a checkpoint has been restored meanwhile.
  virtual std::int64_t epoch_after(std::int64_t held) const = 0;
  // While an epoch is held every pass belongs to it. Otherwise each pass starts the next one.
  virtual void hold_epoch(std::int64_t epoch, std::int64_t total) = 0;
  virtual void release_epoch() = 0;

  // The pass lasts until its last batch, or until the result is destroyed.
  virtual std::shared_ptr<void> start_pass() = 0;
  // Null at the end of the pass.
  virtual AnyBatch next() = 0;
  // The trainer has read the batch. After a restore, a batch that it has not read comes again.
  virtual void note_use() = 0;
};

}  // namespace ddplaunch::detail
