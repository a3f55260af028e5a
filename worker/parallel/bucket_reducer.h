#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "worker/parallel/bucket_queue.h"

namespace c10d {
class Reducer;
}  // namespace c10d

namespace ddplaunch {

// Sums dense gradients over the ranks with c10d::Reducer, which holds them as views of its buckets
// and hands each bucket to the queue as soon as backward has filled it.
class BucketReducer {
 public:
  // Collective. The buckets hold the parameters in this order, which is best that of their
  // gradients.
  BucketReducer(std::vector<at::Tensor> parameters, std::size_t bucket_bytes, const Group& group,
                BucketQueue& queue);
  BucketReducer(const BucketReducer&) = delete;
  BucketReducer& operator=(const BucketReducer&) = delete;
  ~BucketReducer();

  // The next backward is reduced, and must give every parameter a gradient.
  void arm();
  // After that backward.
  void finish();

 private:
  std::vector<at::Tensor> parameters_;
  std::unique_ptr<c10d::Reducer> reducer_;
};

}  // namespace ddplaunch
