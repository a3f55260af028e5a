#include "worker/data/stream_batch.h"

#include <ddplaunch/failure.h>

#include <tuple>
#include <utility>

#include "common/error.h"
#include "worker/comm/collectives.h"
#include "worker/compat/operator_modes.h"
#include "worker/data/permutation.h"

namespace ddplaunch {
namespace {

std::string text_of_failure(const std::exception_ptr& failure) {
  if (!failure) return "";
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "its stream has thrown something that is no std::exception.";
  }
}

}  // namespace

StreamBatch make_stream_batch(const detail::StreamDataset& dataset, StreamStep step,
                              std::uint64_t seed, bool skip_damaged, detail::Placer& placer) {
  StreamBatch result{.batch = nullptr,
                     .rows = std::ssize(step.rows),
                     .cursors = std::move(step.cursors),
                     .trouble = {std::move(step.damage), "", step.failure}};
  if (step.failure) return result;
  try {
    std::vector<detail::AnySample> decoded;
    for (auto& [row, sample] : step.rows) {
      try {
        const OwnGenerators generators(hash_pair(seed, row));
        decoded.push_back(dataset.shards.decode(std::move(sample.value)));
      } catch (const std::exception&) {
        const std::string reason = skip_or_throw(
            fmt::format("sample {} of {}", sample.number, dataset.shards.paths[sample.shard]),
            skip_damaged);
        if (result.trouble.skipped_sample.empty()) result.trouble.skipped_sample = reason;
      }
    }
    result.samples = std::ssize(decoded);
    if (!decoded.empty()) result.batch = dataset.make_batch(decoded, placer);
  } catch (...) {
    result.trouble.failure = std::current_exception();
  }
  return result;
}

std::vector<detail::AnySample> first_samples_of(const detail::Shards& shards, std::size_t count) {
  const OwnGenerators generators(0);
  PartitionReader reader(shards, deal_shards({}, listed_order(shards.paths.size()))[0],
                         {.skip_damaged = true}, {});
  std::vector<detail::AnySample> samples;
  while (samples.size() < count) {
    const std::optional<StreamSample> sample = reader.next();
    if (!sample) break;
    try {
      samples.push_back(shards.decode(sample->value));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its own rank reports it.
    }
  }
  if (samples.empty()) {
    throw Error(
        "this rank can read no sample of the stream, though another rank can. Check that "
        "every node sees the same shards.");
  }
  return samples;
}

StreamTrouble share_trouble(const ProcessGroup& group, const StreamTrouble& own) {
  using Report = std::tuple<std::vector<std::pair<std::size_t, std::string>>, std::string,
                            std::optional<std::string>>;
  const auto reports = all_gather_object(
      group, Report({own.damage.begin(), own.damage.end()}, own.skipped_sample,
                    own.failure ? std::optional(text_of_failure(own.failure)) : std::nullopt));
  if (own.failure) std::rethrow_exception(own.failure);
  StreamTrouble all;
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    const auto& [damage, skipped_sample, failure] = reports[rank];
    if (failure) {
      throw PeerError("rank {} has failed: {}", group.world_rank(static_cast<int>(rank)), *failure);
    }
    all.damage.insert(damage.begin(), damage.end());
    if (all.skipped_sample.empty()) all.skipped_sample = skipped_sample;
  }
  return all;
}

StreamTotals sum_stream_step(const ProcessGroup& group, const StreamPass& pass, int partitions,
                             const StreamBatch& own, bool knows_of_skipped_samples) {
  const bool has_news = own.trouble.failure || !own.trouble.damage.empty() ||
                        (own.samples < own.rows && !knows_of_skipped_samples);
  std::vector<std::int64_t> sums{own.rows, own.samples, has_news ? 1 : 0};
  const int first = pass.first_partition();
  std::vector<PartitionCursor> reported(partitions);
  std::ranges::copy(own.cursors, reported.begin() + first);
  if (!pass.reports(first)) reported[first] = {};
  append_cursors(reported, sums);
  all_reduce(group, sums, Op::kSum, "a stream's next batch");

  StreamTotals totals{sums[0], sums[1], cursors_in(std::span(sums).subspan(3)), {}};
  if (sums[2] > 0) totals.trouble = share_trouble(group, own.trouble);
  if (own.cursors.front() != totals.cursors[first]) {
    throw Error(
        "this rank and a lower one read the same shards, and have got different numbers of samples "
        "from them. Check that every node sees the same files, and that the stream's reader gives "
        "the same samples every time.");
  }
  return totals;
}

}  // namespace ddplaunch
