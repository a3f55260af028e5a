#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/options.h>

#include <memory>
#include <vector>

#include "worker/comm/group.h"
#include "worker/parallel/bucket_queue.h"

namespace ddplaunch {

// Sums dense gradients over the ranks, and hands each bucket of them to the queue as soon as
// backward has filled it.
class Reducer {
 public:
  virtual ~Reducer() = default;

  // The next backward is reduced, and must give every parameter a gradient.
  virtual void arm() = 0;
  // After that backward. On a device this orders the current stream, and does not block.
  virtual void finish() = 0;
};

// Both are collective. The buckets hold the parameters in this order, which is best that of their
// gradients.

// Copies the gradients into flat buckets, and leaves each sum whole in .grad().
std::unique_ptr<Reducer> make_bucket_reducer(std::vector<at::Tensor> parameters,
                                             const ReplicaOptions& options, const Group& group,
                                             BucketQueue& queue);
// Takes the gradients as autograd makes them. With split state it leaves only this rank's piece in
// .grad(), and frees the rest on the way. Without, they must all be where shared memory serves.
std::unique_ptr<Reducer> make_direct_reducer(const std::vector<at::Tensor>& parameters,
                                             const ReplicaOptions& options, const Group& group,
                                             BucketQueue& queue);

}  // namespace ddplaunch
