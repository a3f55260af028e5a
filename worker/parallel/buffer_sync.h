#pragma once

#include <functional>
#include <string>
#include <vector>

#include "worker/comm/process_group.h"
#include "worker/model/model.h"

namespace ddplaunch {

// Copies rank 0's buffers of one module to the other ranks.
class BufferSync {
 public:
  BufferSync(const ProcessGroup& group, const Model& model) : group_(group), model_(model) {}

  // Whether a buffer has changed its shape on this rank since the ranks last compared.
  bool has_resized() const;
  // Collective. `compare_shapes` must be true if any rank has resized a buffer. A buffer whose
  // shape differs between ranks, such as a cache that grows with the input, stays each rank's own.
  void broadcast(bool compare_shapes);

 private:
  struct Buffer {
    std::vector<std::int64_t> shape;
    std::int64_t version = 0;  // As the last broadcast left it.
    bool differs_in_shape = false;
  };

  void find_different_shapes(const std::vector<NamedTensor>& buffers);

  const ProcessGroup& group_;
  const Model& model_;
  std::vector<Buffer> buffers_;
  bool has_warned_ = false;
};

}  // namespace ddplaunch
