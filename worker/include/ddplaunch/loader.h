#pragma once

#include <ddplaunch/detail/batch_stream.h>

#include <cstdint>
#include <iterator>
#include <memory>
#include <utility>

namespace ddplaunch {

// What StreamOptions::skip_damaged has left out, over all ranks and since the run's first step.
struct Skipped {
  std::int64_t shards = 0;  // Each counts once, however often it is read.
  std::int64_t samples = 0;
};

namespace detail {

struct Trackable;

template <class Batch>
class BatchIterator {
 public:
  explicit BatchIterator(BatchStream& stream)
      : stream_(&stream), pass_(stream.start_pass()), batch_(stream.next()) {}

  Batch& operator*() const { return *operator->(); }
  Batch* operator->() const {
    stream_->note_use();
    return static_cast<Batch*>(batch_.get());
  }
  BatchIterator& operator++() {
    batch_.reset();  // First, so that the device does not hold both batches.
    batch_ = stream_->next();
    return *this;
  }
  bool operator==(std::default_sentinel_t /*end*/) const { return !batch_; }

 private:
  BatchStream* stream_;
  std::shared_ptr<void> pass_;
  AnyBatch batch_;
};

class EpochRange {
 public:
  class Iterator {
   public:
    Iterator(BatchStream& stream, std::int64_t end)
        : stream_(&stream), epoch_(stream.next_epoch()), end_(end) {
      stream_->hold_epoch(epoch_, end_);
    }

    std::int64_t operator*() const { return epoch_; }
    Iterator& operator++() {
      epoch_ = stream_->epoch_after(epoch_);
      stream_->hold_epoch(epoch_, end_);
      return *this;
    }
    bool operator==(std::default_sentinel_t /*end*/) const { return epoch_ >= end_; }

   private:
    BatchStream* stream_;
    std::int64_t epoch_;
    std::int64_t end_;
  };

  EpochRange(BatchStream& stream, std::int64_t end) : stream_(&stream), end_(end) {}
  EpochRange(const EpochRange&) = delete;
  EpochRange& operator=(const EpochRange&) = delete;
  ~EpochRange() { stream_->release_epoch(); }

  Iterator begin() const { return {*stream_, end_}; }
  static std::default_sentinel_t end() { return {}; }

 private:
  BatchStream* stream_;
  std::int64_t end_;
};

}  // namespace detail

// This rank's slices of a dataset's global batches, on its device. Made by Context::loader.
// Each step has the same samples at any world size, and each sample comes once in an epoch. All
// ranks take the same number of steps, so a last slice may be empty or a dummy. Iterating is local,
// except that a pass with a sampler starts with a collective, and each batch of a ShardStream is
// one.
template <class Batch>
class Loader {
 public:
  explicit Loader(std::unique_ptr<detail::BatchStream> stream) : stream_(std::move(stream)) {}

  // Steps in an epoch. Throws for a ShardStream whose lengths are unknown.
  std::int64_t size() const { return stream_->steps_per_epoch(); }

  // The samples in this rank's slice of the current batch. It is 0 for a dummy batch.
  std::int64_t slice_size() const { return stream_->slice_size(); }

  Skipped skipped() const { return stream_->skipped(); }

  // The epochs that remain until there have been `total`, numbered from 0.
  detail::EpochRange epochs(std::int64_t total) & { return {*stream_, total}; }

  // Starts a pass over the data, and ends any earlier pass. Outside epochs(), a pass is an epoch.
  detail::BatchIterator<Batch> begin() { return detail::BatchIterator<Batch>(*stream_); }
  std::default_sentinel_t end() const { return {}; }

 private:
  friend struct detail::Trackable;

  std::unique_ptr<detail::BatchStream> stream_;
};

}  // namespace ddplaunch
