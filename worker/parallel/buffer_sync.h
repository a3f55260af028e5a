#pragma once

#include <cstdint>
#include <vector>

#include "worker/comm/group.h"
#include "worker/graph/model.h"

namespace ddplaunch {

// Gives every rank rank 0's buffers, without spoiling graphs that have yet to run backward.
class BufferSync {
 public:
  // Collective.
  void run(const Group& group, const std::vector<NamedTensor>& buffers);

 private:
  std::vector<std::int64_t> versions_;  // As the last run left them.
};

}  // namespace ddplaunch
