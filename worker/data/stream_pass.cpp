#include "worker/data/stream_pass.h"

#include <limits>
#include <utility>

#include "worker/data/batch_sampler.h"

namespace ddplaunch {
namespace {

constexpr std::int64_t kCancelled = std::numeric_limits<std::int64_t>::max();

}  // namespace

StreamPass::StreamPass(const detail::Shards& shards, Plan plan, int rank, int world_size)
    : layout_(plan.layout),
      first_row_(slice_start(layout_.batch_size, rank, world_size)),
      end_row_(slice_start(layout_.batch_size, rank + 1, world_size)) {
  const auto [first, end] = layout_.partitions_in(first_row_, end_row_);
  first_partition_ = first;
  for (int number = first; number < end; ++number) {
    partitions_.emplace_back(
        PartitionReader(shards, std::move(plan.segments[number]),
                        {layout_.window, plan.seed, plan.skip_damaged}, plan.cursors[number]),
        plan.first_step);
  }
}

StreamStep StreamPass::read(std::int64_t step) {
  StreamStep result;
  int number = first_partition_;
  for (Partition& partition : partitions_) {
    std::int64_t turn = partition.next_step;
    for (; turn < step; turn = partition.next_step) partition.next_step.wait(turn);
    if (turn == kCancelled) return {};
    read_rows(number++, partition, result);
    partition.next_step.compare_exchange_strong(turn, step + 1);  // Unless it is cancelled.
    partition.next_step.notify_all();
  }
  return result;
}

void StreamPass::read_rows(int number, Partition& partition, StreamStep& step) const {
  try {
    const std::size_t end = layout_.first_row(number + 1);
    for (std::size_t row = layout_.first_row(number); row < end && !partition.failure; ++row) {
      std::optional<StreamSample> sample = partition.reader.next();
      if (!sample) break;
      if (row >= first_row_ && row < end_row_) step.rows.push_back({row, std::move(*sample)});
    }
  } catch (...) {
    partition.failure = std::current_exception();
  }
  if (!step.failure) step.failure = partition.failure;
  step.cursors.push_back(partition.reader.cursor());
  step.damage.merge(partition.reader.take_damage());
}

void StreamPass::cancel() {
  for (Partition& partition : partitions_) {
    partition.next_step = kCancelled;
    partition.next_step.notify_all();
  }
}

}  // namespace ddplaunch
