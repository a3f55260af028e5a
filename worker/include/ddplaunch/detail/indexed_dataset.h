#pragma once

#include <ddplaunch/datasets.h>
#include <ddplaunch/detail/batch.h>
#include <ddplaunch/detail/batch_stream.h>
#include <torch/data/datasets/map.h>
#include <torch/data/datasets/shared.h>

#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

// How the samples of a LibTorch dataset become batches.
namespace ddplaunch::detail {

template <class Dataset>
using BatchOf = decltype(collate<Dataset>(std::declval<typename Dataset::BatchType>()));

template <class Dataset>
concept ListsItsSamples =
    std::same_as<BatchOf<Dataset>, std::vector<typename Dataset::ExampleType>>;

template <class Dataset>
concept IsMapped = kIsA<Dataset, torch::data::datasets::MapDataset>;

// Whether a batch is the same as its samples read one by one.
template <class Dataset>
constexpr bool reads_one_by_one() {
  if constexpr (IsMapped<Dataset>) {
    return requires { typename Dataset::TransformType::InputType; } &&
           reads_one_by_one<typename Dataset::DatasetType>();
  } else if constexpr (kIsA<Dataset, torch::data::datasets::SharedBatchDataset>) {
    return reads_one_by_one<std::remove_reference_t<decltype(*std::declval<Dataset&>())>>();
  } else {
    return requires {
      requires std::same_as<typename Dataset::BatchType,
                            std::vector<typename Dataset::ExampleType>>;
    };
  }
}

// Whether the dataset reads one by one, before any transforms of whole batches.
template <class Dataset>
constexpr bool starts_one_by_one() {
  if constexpr (IsMapped<Dataset>) {
    return starts_one_by_one<typename Dataset::DatasetType>();
  } else {
    return reads_one_by_one<Dataset>();
  }
}

template <class Dataset>
Dataset::BatchType get_seeded_batch(Dataset& dataset, c10::ArrayRef<std::size_t> samples,
                                    c10::ArrayRef<std::uint64_t> seeds) {
  if constexpr (reads_one_by_one<Dataset>()) {
    typename Dataset::BatchType batch;
    for (std::size_t row = 0; row < samples.size(); ++row) {
      with_generator(seeds[row], [&] {
        for (auto&& sample : dataset.get_batch(std::vector{samples[row]})) {
          batch.push_back(std::move(sample));
        }
      });
    }
    return batch;
  } else {
    // MapDataset shows its parts only as const.
    auto& inner = const_cast<Dataset::DatasetType&>(dataset.dataset());
    auto& transform = const_cast<Dataset::TransformType&>(dataset.transform());
    return transform.apply_batch(get_seeded_batch(inner, samples, seeds));
  }
}

template <class Dataset>
class DatasetReader {
 public:
  using Batch = BatchOf<Dataset>;

  explicit DatasetReader(Dataset dataset) : dataset_(std::move(dataset)) {}

  const Dataset& dataset() const { return dataset_; }

  std::uint64_t content_digest() const {
    if constexpr (std::same_as<Dataset, TokenDataset>) return dataset_.content_digest();
    return 0;
  }

  AnyBatch fetch(c10::ArrayRef<std::size_t> samples, c10::ArrayRef<std::uint64_t> seeds,
                 Placer& placer) {
    const auto copies = [this](std::size_t count) {
      return read(std::vector<std::size_t>(count, 0), {});
    };
    auto batch = std::make_shared<Batch>(
        samples.empty() ? empty_batch<Batch, ListsItsSamples<Dataset>>(
                              copies, std::same_as<Batch, typename Dataset::BatchType>)
                        : read(samples.vec(), seeds));
    place(*batch, placer);
    return batch;
  }

 private:
  // NOLINTNEXTLINE(performance-unnecessary-value-param): some datasets take the vector by value.
  Batch read(std::vector<std::size_t> samples,
             [[maybe_unused]] c10::ArrayRef<std::uint64_t> seeds) {
    if constexpr (std::same_as<Dataset, TokenDataset>) {
      return dataset_.get_stacked(samples);
    } else {
      std::unique_lock lock(mutex_);
      auto batch = [&]() -> Dataset::BatchType {
        if constexpr (starts_one_by_one<Dataset>()) {
          if (!seeds.empty()) return get_seeded_batch(dataset_, samples, seeds);
        }
        return dataset_.get_batch(std::move(samples));
      }();
      lock.unlock();
      return collate<Dataset>(std::move(batch));
    }
  }

  Dataset dataset_;
  std::mutex mutex_;  // Threads share a dataset that cannot be copied.
};

template <class Reader>
Fetch fetch_from(std::shared_ptr<Reader> reader) {
  return std::bind_front(&Reader::fetch, std::move(reader));
}

template <class Dataset>
IndexedDataset indexed_dataset(Dataset dataset) {
  static_assert(
      !Dataset::is_stateful &&
          std::is_convertible_v<std::vector<std::size_t>, typename Dataset::BatchRequestType>,
      "ddplaunch's loader needs a dataset with random access, or a ddplaunch::ShardStream.");
  using Reader = DatasetReader<Dataset>;
  auto first = std::make_shared<Reader>(std::move(dataset));
  const auto open = [first]([[maybe_unused]] int index) -> Fetch {
    if constexpr (std::is_copy_constructible_v<Dataset>) {
      if (index > 0) return fetch_from(std::make_shared<Reader>(first->dataset()));
    }
    return fetch_from(first);
  };
  return {.samples = [first] { return first->dataset().size(); },
          .open = open,
          .takes_seeds = starts_one_by_one<Dataset>(),
          .content_digest = first->content_digest()};
}

}  // namespace ddplaunch::detail
