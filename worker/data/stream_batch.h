#pragma once

#include <ddplaunch/detail/batch_stream.h>

#include <cstdint>
#include <exception>
#include <string>
#include <vector>

#include "worker/comm/process_group.h"
#include "worker/data/stream_pass.h"

// One step of a stream: how a rank makes its slice, and how the ranks agree on the whole.
namespace ddplaunch {

struct StreamTrouble {
  ShardDamage damage;
  std::string skipped_sample;  // The reason for the first one.
  std::exception_ptr failure;
};

struct StreamBatch {
  detail::AnyBatch batch;    // Null if the slice has no samples.
  std::int64_t rows = 0;     // The samples that were read.
  std::int64_t samples = 0;  // Those of them that were not skipped.
  std::vector<PartitionCursor> cursors;
  StreamTrouble trouble;
};

// Decodes and collates. It never throws, because the other ranks must hear of a failure.
StreamBatch make_stream_batch(const detail::StreamDataset& dataset, StreamStep step,
                              std::uint64_t seed, bool skip_damaged, detail::Placer& placer);

// Decoded samples from the start of the stream, for the shapes of empty and dummy batches.
std::vector<detail::AnySample> first_samples_of(const detail::Shards& shards, std::size_t count);

// Collective. Returns the trouble of all ranks. If any has failed, all throw.
StreamTrouble share_trouble(const ProcessGroup& group, const StreamTrouble& own);

struct StreamTotals {
  std::int64_t rows = 0;
  std::int64_t samples = 0;
  std::vector<PartitionCursor> cursors;
  StreamTrouble trouble;
};

// Collective: one all-reduce, and an all-gather if there is news of trouble.
StreamTotals sum_stream_step(const ProcessGroup& group, const StreamPass& pass, int partitions,
                             const StreamBatch& own, bool knows_of_skipped_samples);

}  // namespace ddplaunch
