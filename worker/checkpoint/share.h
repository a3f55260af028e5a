#pragma once

#include <map>
#include <optional>
#include <string>

#include "worker/checkpoint/tracked.h"
#include "worker/parallel/data_parallel.h"

namespace ddplaunch {

// What one rank writes: its part of the shared tensors, and its own.
struct Share {
  std::map<std::string, at::Tensor> shared;
  std::map<std::string, at::Tensor> own;
  bool has_pieces = false;
  std::string layout;  // Where the ranks' are equal, their parts add up to the whole.
};

// Each rank writes its pieces. They divide what their replicas keep equal, and rank 0 writes the
// rest.
Share share_out(const Contents& contents, const Group& group, const DataParallel& parallel);

// Collective. Throws Error unless the shares add up.
void require_same_layout(const Share& share, const Group& group);
// Collective. The key of a small shared value that is not the same on all ranks.
std::optional<std::string> find_unequal(const Contents& contents, const Group& group);

}  // namespace ddplaunch
