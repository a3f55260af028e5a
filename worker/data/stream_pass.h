#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <exception>
#include <vector>

#include "worker/data/partition_reader.h"

namespace ddplaunch {

// What one rank has read for one step.
struct StreamStep {
  struct Row {
    std::size_t row;  // In a full global batch.
    StreamSample sample;
  };

  std::vector<Row> rows;
  std::vector<PartitionCursor> cursors;  // After this step, of each partition that the rank reads.
  ShardDamage damage;
  std::exception_ptr failure;
};

// One rank's readers in one pass. The rank has fixed rows of each global batch, and reads every
// partition that fills any of them.
class StreamPass {
 public:
  struct Plan {
    StreamLayout layout;
    std::vector<std::vector<Segment>> segments;  // Of each partition.
    std::vector<PartitionCursor> cursors;
    std::int64_t first_step = 0;
    std::uint64_t seed = 0;
    bool skip_damaged = false;
  };

  StreamPass(const detail::Shards& shards, Plan plan, int rank, int world_size);

  int first_partition() const { return first_partition_; }
  // Of the ranks that read a partition, the one with its first row reports its cursor.
  bool reports(int partition) const { return layout_.first_row(partition) >= first_row_; }

  // Several threads may read different steps at once. In each partition, a step waits for the one
  // before it, so every step must be read, until cancel().
  StreamStep read(std::int64_t step);
  void cancel();

 private:
  struct Partition {
    Partition(PartitionReader its_reader, std::int64_t step)
        : reader(std::move(its_reader)), next_step(step) {}

    PartitionReader reader;
    std::atomic<std::int64_t> next_step;
    std::exception_ptr failure;
  };

  void read_rows(int number, Partition& partition, StreamStep& step) const;

  StreamLayout layout_;
  std::size_t first_row_;
  std::size_t end_row_;
  int first_partition_ = 0;
  std::deque<Partition> partitions_;
};

}  // namespace ddplaunch
