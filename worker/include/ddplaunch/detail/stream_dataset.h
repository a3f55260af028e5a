#pragma once

#include <ddplaunch/detail/batch.h>
#include <ddplaunch/detail/batch_stream.h>
#include <ddplaunch/stream.h>

#include <memory>
#include <utility>
#include <vector>

// How the samples of a ShardStream become batches.
namespace ddplaunch::detail {

template <class Sample>
struct SamplesOf {
  using ExampleType = Sample;
};

template <class Sample>
auto stack_or_list(std::vector<Sample> samples) {
  return collate<SamplesOf<Sample>>(std::move(samples));
}

template <class Sample>
using BatchOfSamples = decltype(stack_or_list(std::vector<Sample>()));

template <class Sample, class Batch>
StreamDataset stream_dataset(CollatedStream<Sample, Batch> stream, bool has_own_collate) {
  const auto collate_copies = [function =
                                   std::move(stream.collate)](c10::ArrayRef<AnySample> samples) {
    std::vector<Sample> copies;
    copies.reserve(samples.size());
    for (const AnySample& sample : samples) {
      copies.push_back(*static_cast<const Sample*>(sample.get()));
    }
    return function(std::move(copies));
  };
  const auto make_batch = [=](c10::ArrayRef<AnySample> samples, Placer& placer) {
    auto batch = std::make_shared<Batch>(collate_copies(samples));
    place(*batch, placer);
    return batch;
  };
  const auto make_empty_batch = [=](const AnySample& any, Placer& placer) {
    const auto copies = [&](std::size_t count) { return collate_copies(std::vector(count, any)); };
    auto batch = std::make_shared<Batch>(
        empty_batch<Batch, std::same_as<Batch, std::vector<Sample>>>(copies, has_own_collate));
    place(*batch, placer);
    return batch;
  };
  return {std::move(stream.shards), make_batch, make_empty_batch};
}

}  // namespace ddplaunch::detail
