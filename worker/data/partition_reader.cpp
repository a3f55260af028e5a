#include "worker/data/partition_reader.h"

#include <ddplaunch/failure.h>

#include <new>
#include <utility>

#include "common/error.h"
#include "worker/data/permutation.h"

namespace ddplaunch {

void append_cursors(const std::vector<PartitionCursor>& cursors,
                    std::vector<std::int64_t>& numbers) {
  for (const PartitionCursor& cursor : cursors) {
    numbers.insert(numbers.end(), {cursor.segment, cursor.samples_read, cursor.taken});
  }
}

std::vector<PartitionCursor> cursors_in(std::span<const std::int64_t> numbers) {
  std::vector<PartitionCursor> cursors;
  for (; numbers.size() >= 3; numbers = numbers.subspan(3)) {
    cursors.push_back({numbers[0], numbers[1], numbers[2]});
  }
  return cursors;
}

std::string skip_or_throw(const std::string& place, bool skip_damaged) {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    const std::string_view reason = error.what();  // LibTorch adds its stack as further lines.
    const std::string_view line = reason.substr(0, reason.find('\n'));
    std::string text =
        fmt::format("cannot read {}: {}{}", place, line, line.ends_with('.') ? "" : ".");
    if (skip_damaged) return text;
    text += " Repair the shard, or give the loader {.skip_damaged = true}.";
    if (dynamic_cast<const PermanentFailure*>(&error) != nullptr) throw PermanentFailure(text);
    throw Error("{}", text);
  }
}

PartitionReader::PartitionReader(const detail::Shards& shards, std::vector<Segment> segments,
                                 const Options& options, const PartitionCursor& cursor)
    : shards_(shards),
      segments_(std::move(segments)),
      options_(options),
      reading_{cursor.segment, cursor.samples_read},
      upcoming_start_(cursor) {}

std::optional<StreamSample> PartitionReader::next() {
  // A resumed window can have no samples left, if a shard has been damaged since the save.
  while (current_start_.taken >= std::ssize(current_)) {
    if (upcoming_.empty() && !read_ahead()) return std::nullopt;
    start_next_window();
  }
  if (options_.window > 1) read_ahead();
  return std::move(current_[current_start_.taken++]);
}

PartitionCursor PartitionReader::cursor() const {
  if (current_start_.taken < std::ssize(current_)) return current_start_;
  return upcoming_.empty() && upcoming_start_.taken == 0 ? reading_ : upcoming_start_;
}

void PartitionReader::start_next_window() {
  while (upcoming_.size() < options_.window && read_ahead()) {
  }
  current_start_ = std::exchange(upcoming_start_, reading_);
  current_.clear();
  const StreamSample& first = upcoming_.front();
  const Permutation order(upcoming_.size(), hash_pair(hash_pair(options_.seed, first.shard),
                                                      static_cast<std::uint64_t>(first.number)));
  for (std::size_t place = 0; place < upcoming_.size(); ++place) {
    current_.push_back(std::move(upcoming_[upcoming_.size() > 1 ? order(place) : 0]));
  }
  upcoming_.clear();
}

bool PartitionReader::read_ahead() {
  for (; reading_.segment < std::ssize(segments_); reading_ = {reading_.segment + 1}) {
    const Segment& segment = segments_[reading_.segment];
    const std::int64_t number = segment.first + reading_.samples_read;
    try {
      if (detail::AnySample value = read_from(segment)) {
        if (upcoming_.empty()) {  // A resume then opens no shard that has ended.
          upcoming_start_ = {reading_.segment, reading_.samples_read, upcoming_start_.taken};
        }
        upcoming_.push_back({std::move(value), segment.shard, number});
        ++reading_.samples_read;
        return true;
      }
    } catch (const std::exception&) {
      damage_[segment.shard] =
          skip_or_throw(fmt::format("sample {} of {}", number, shards_.paths[segment.shard]),
                        options_.skip_damaged);
    }
    reader_.reset();
  }
  return false;
}

// Null at the segment's end.
detail::AnySample PartitionReader::read_from(const Segment& segment) {
  const std::int64_t number = segment.first + reading_.samples_read;
  if (number == segment.end && !segment.ends_shard) return nullptr;
  if (!reader_) {
    reader_ = shards_.open(shards_.paths[segment.shard]);
    if (const std::int64_t found = number > 0 ? reader_->skip(number) : 0; found < number) {
      throw PermanentFailure(fmt::format("the shard has only {} samples", found));
    }
  }
  detail::AnySample value = reader_->next();
  if (segment.end && (value == nullptr) != (number == *segment.end)) {
    throw PermanentFailure(value ? "the shard has more samples than its length says"
                                 : "the shard has fewer samples than its length says");
  }
  return value;
}

}  // namespace ddplaunch
