#pragma once

#include <ddplaunch/detail/batch.h>
#include <ddplaunch/detail/batch_stream.h>

#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace ddplaunch::detail {

template <class Dataset>
using BatchOf = decltype(collate<Dataset>(std::declval<typename Dataset::BatchType>()));

template <class Dataset>
concept ListsItsSamples =
    std::same_as<BatchOf<Dataset>, std::vector<typename Dataset::ExampleType>>;

// Runs `work`, whose random numbers then have no effect on the trainer's.
DDPLAUNCH_API void without_drawing(const std::function<void()>& work);
DDPLAUNCH_API void warn_of_no_empty_batch(const char* reason);

template <class Dataset>
class DatasetReader {
 public:
  using Batch = BatchOf<Dataset>;

  explicit DatasetReader(Dataset dataset) : dataset_(std::move(dataset)) {}

  const Dataset& dataset() const { return dataset_; }

  AnyBatch fetch(c10::ArrayRef<std::size_t> samples, Placer& placer) {
    auto batch = std::make_shared<Batch>(samples.empty() ? empty_batch() : read(samples.vec()));
    place(*batch, placer);
    return batch;
  }

 private:
  // NOLINTNEXTLINE(performance-unnecessary-value-param): some datasets take the vector by value.
  Batch read(std::vector<std::size_t> samples) {
    std::unique_lock lock(mutex_);
    auto batch = dataset_.get_batch(std::move(samples));
    lock.unlock();
    return collate<Dataset>(std::move(batch));
  }

  Batch empty_batch() {
    if constexpr (SelfMoving<Batch> || ListsItsSamples<Dataset>) {
      return read({});
    } else {
      if constexpr (has_own_type<Batch>()) {
        try {
          return read({});
        } catch (const std::exception& error) {
          warn_of_no_empty_batch(error.what());
        }
      }
      // Nothing can be stacked from no samples, so the shapes come from sample 0.
      Batch batch = read({0});
      if constexpr (std::same_as<Batch, typename Dataset::BatchType>) {
        without_drawing([&] { remove_the_sample(batch, read({0, 0})); });
      } else {
        remove_the_sample(batch, batch);  // We have stacked it, along dimension 0.
      }
      return batch;
    }
  }

  Dataset dataset_;
  std::mutex mutex_;  // Threads share a dataset that cannot be copied.
};

template <class Reader>
Fetch fetch_from(std::shared_ptr<Reader> reader) {
  return [reader = std::move(reader)](c10::ArrayRef<std::size_t> samples, Placer& placer) {
    return reader->fetch(samples, placer);
  };
}

template <class Dataset>
BatchSource dataset_source(Dataset dataset) {
  static_assert(
      !Dataset::is_stateful &&
          std::is_convertible_v<std::vector<std::size_t>, typename Dataset::BatchRequestType>,
      "ddplaunch's loader needs a dataset with random access, not a stream.");
  using Reader = DatasetReader<Dataset>;
  auto first = std::make_shared<Reader>(std::move(dataset));
  const auto open = [first]([[maybe_unused]] int index) -> Fetch {
    if constexpr (std::is_copy_constructible_v<Dataset>) {
      if (index > 0) return fetch_from(std::make_shared<Reader>(first->dataset()));
    }
    return fetch_from(first);
  };
  return {.samples = [first] { return first->dataset().size(); }, .open = open};
}

}  // namespace ddplaunch::detail
