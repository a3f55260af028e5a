#pragma once

#include <ddplaunch/detail/shards.h>

#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "worker/data/stream_plan.h"

namespace ddplaunch {

struct StreamSample {
  detail::AnySample value;
  std::size_t shard = 0;
  std::int64_t number = 0;  // In the shard.
};

// Where a partition continues. A resume reads its current window again, and nothing before that.
struct PartitionCursor {
  std::int64_t segment = 0;  // This and `samples_read` say where the window starts.
  std::int64_t samples_read = 0;
  std::int64_t taken = 0;  // From the window.

  bool operator==(const PartitionCursor&) const = default;
};

// Cursors as numbers, for an all-reduce or a checkpoint.
void append_cursors(const std::vector<PartitionCursor>& cursors,
                    std::vector<std::int64_t>& numbers);
std::vector<PartitionCursor> cursors_in(std::span<const std::int64_t> numbers);

// Why each shard cannot be read to its end.
using ShardDamage = std::map<std::size_t, std::string>;

// Call it in a handler. Returns the text for a warning if the exception is to be skipped. Otherwise
// it throws that text, with the fix. `place` names the shard, and perhaps the sample.
std::string skip_or_throw(const std::string& place, bool skip_damaged);

// Reads a partition's segments in order, and shuffles one window of samples after another. A
// buffer that keeps samples for a random time could be restored only by reading the whole epoch.
class PartitionReader {
 public:
  struct Options {
    std::size_t window = 1;
    std::uint64_t seed = 0;
    bool skip_damaged = false;
  };

  // It opens nothing yet.
  PartitionReader(const detail::Shards& shards, std::vector<Segment> segments,
                  const Options& options, const PartitionCursor& cursor);

  // Nothing at the end. After an exception, do not call it again.
  std::optional<StreamSample> next();
  PartitionCursor cursor() const;
  // The shards that were skipped since the last call.
  ShardDamage take_damage() { return std::exchange(damage_, {}); }

 private:
  void start_next_window();
  bool read_ahead();
  detail::AnySample read_from(const Segment& segment);

  const detail::Shards& shards_;
  std::vector<Segment> segments_;
  Options options_;
  ShardDamage damage_;

  std::unique_ptr<detail::AnyShardReader> reader_;
  PartitionCursor reading_;
  // The next window is read while the current one empties, so that no step reads a whole window.
  std::vector<StreamSample> current_;
  std::vector<StreamSample> upcoming_;
  PartitionCursor current_start_;
  PartitionCursor upcoming_start_;
};

}  // namespace ddplaunch
