#include "worker/parallel/bucket_queue.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <utility>

namespace ddplaunch {

void BucketQueue::expect(const std::vector<Source>& sources) {
  lanes_.clear();
  for (const Source source : sources) lanes_.push_back({.source = source});
}

void BucketQueue::submit(Source source, std::function<void()> start, bool is_last) {
  const std::scoped_lock lock(mutex_);
  const auto lane = std::ranges::find(lanes_, source, &Lane::source);
  TORCH_INTERNAL_ASSERT(lane != lanes_.end());
  lane->waiting.push_back(std::move(start));
  lane->complete = is_last;

  while (!lanes_.empty()) {
    for (const auto& start_next : std::exchange(lanes_.front().waiting, {})) start_next();
    if (!lanes_.front().complete) break;
    lanes_.pop_front();
  }
}

void BucketQueue::require_all_started() const {
  TORCH_INTERNAL_ASSERT(lanes_.empty(), "a backward ended with buckets that were never ready");
}

}  // namespace ddplaunch
