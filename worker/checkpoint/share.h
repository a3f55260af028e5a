#pragma once

#include <map>
#include <string>

#include "worker/checkpoint/tracked.h"
#include "worker/parallel/data_parallel.h"

namespace ddplaunch {

// What one rank writes: its part of the shared tensors, and its own.
struct Share {
  std::map<std::string, at::Tensor> shared;
  std::map<std::string, at::Tensor> own;
  std::optional<std::string> unequal_key;  // Of a small value that is not rank 0's on all ranks.
};

// Collective. The ranks divide what their replicas keep equal, and rank 0 writes the rest.
Share share_out(const Contents& contents, const Group& group, const DataParallel& parallel);

}  // namespace ddplaunch
