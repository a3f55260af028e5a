#include "worker/parallel/buffer_sync.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <utility>

#include "common/log.h"
#include "worker/comm/collectives.h"
#include "worker/compat/tensors.h"

namespace ddplaunch {

bool BufferSync::has_resized() const {
  return !std::ranges::equal(model_.buffers(), buffers_, [](const auto& now, const Buffer& before) {
    return now.tensor.sizes() == before.shape;
  });
}

void BufferSync::find_different_shapes(const std::vector<NamedTensor>& buffers) {
  std::vector<std::int64_t> digests;
  digests.reserve(buffers.size());
  for (const NamedTensor& buffer : buffers) {
    digests.push_back(static_cast<std::int64_t>(c10::get_hash(buffer.tensor.sizes()) >> 1U));
  }
  const std::vector<bool> differs = differ_between_ranks(group_, digests, "a check of buffers");
  for (std::size_t index = 0; index < buffers.size(); ++index) {
    buffers_[index].shape = buffers[index].tensor.sizes().vec();
    buffers_[index].differs_in_shape = differs[index];
    if (!differs[index] || group_.rank() != 0 || std::exchange(has_warned_, true)) continue;
    log_warning(fmt::format(
        "buffer '{}' of {} has different shapes on the ranks, so each rank keeps its own. If that "
        "is meant for all buffers, replicate with {{.buffers = Buffers::kLocal}}.",
        buffers[index].name(), model_.name));
  }
}

// A write increments a buffer's version, and a graph that has saved the buffer then throws in
// backward. That is right if this rank has changed the buffer, as the graph needs its own values.
// Any other buffer is a constant, or BatchNorm's statistics, and is written through an alias.
void BufferSync::broadcast(bool compare_shapes) {
  const std::vector<NamedTensor> buffers = model_.buffers();
  buffers_.resize(buffers.size());
  if (compare_shapes) find_different_shapes(buffers);
  Tensors targets;
  for (std::size_t index = 0; index < buffers.size(); ++index) {
    const at::Tensor& buffer = buffers[index].tensor;
    if (buffer.layout() != at::kStrided || buffers_[index].differs_in_shape) continue;
    const bool has_changed = version_of(buffer) != buffers_[index].version;
    targets.push_back(has_changed ? buffer : buffer.variable_data());
  }
  broadcast_from_main(group_, targets);
  for (std::size_t index = 0; index < buffers.size(); ++index) {
    buffers_[index].version = version_of(buffers[index].tensor);
  }
}

}  // namespace ddplaunch
