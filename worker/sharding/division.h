#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "worker/comm/cut.h"
#include "worker/comm/group.h"
#include "worker/sharding/mark.h"

namespace ddplaunch {

// How a parameter is divided among the ranks. Its gradient and optimizer state are this rank's
// piece. A shard is that piece itself, and a split parameter is whole.
struct Division {
  const Group& group;
  bool is_shard;
  std::vector<std::int64_t> shape;  // Of the whole.
  Cut cut;
  c10::intrusive_ptr<Mark> gradient_mark;
  double latest_rate = 0;  // Ranks that step at different rates would not show as drift.

  const std::string& name() const { return gradient_mark->name; }
};

// The process has one list of these, as optimizers and weight files know no Context.
Division& divide(const at::Tensor& parameter, const Group& group, bool is_shard,
                 at::IntArrayRef shape, const std::string& name);
// Both are null for any other tensor.
Division* division_of(const at::Tensor& parameter);
const Division* shard_division_of(const at::Tensor& parameter);

// This rank's piece of a gradient, which is whole if the trainer has put it there.
at::Tensor piece_of_gradient(const Division& division, const at::Tensor& gradient);

}  // namespace ddplaunch
