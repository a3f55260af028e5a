#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <vector>

namespace ddplaunch {

// Starts each bucket's collective as early as it can in an order that is the same on every rank.
// A reducer orders its own buckets, but two of them interleave as each rank's graph happens to
// run, and buckets of one size would then be added to the wrong ones without any error.
class BucketQueue {
 public:
  using Source = const void*;

  // Before a backward: these sources will submit buckets, which are to go in this order.
  void expect(const std::vector<Source>& sources);
  // During it, from any of autograd's threads. No two calls of `start` overlap.
  void submit(Source source, std::function<void()> start, bool is_last);
  // After it.
  void require_all_started() const;

 private:
  struct Lane {
    Source source;
    std::vector<std::function<void()>> waiting{};
    bool complete = false;
  };

  std::mutex mutex_;
  std::deque<Lane> lanes_;
};

}  // namespace ddplaunch
