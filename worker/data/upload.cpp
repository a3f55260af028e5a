#include "worker/data/upload.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <fmt/ranges.h>

#include <utility>

#include "common/error.h"
#include "worker/device/waits.h"

namespace ddplaunch {
namespace {

// Enough that the device never runs dry while the host waits.
constexpr std::size_t kMaxBatchesAhead = 3;

// Only a copy from pinned memory runs beside the host. The block is always ours, as a dataset may
// write to its own again while the copy is under way. LibTorch keeps ours until the copy is done.
at::Tensor staged(const at::Tensor& tensor) {
  return at::empty_like(tensor, tensor.options().pinned_memory(true)).copy_(tensor);
}

}  // namespace

UploadLane::UploadLane(c10::Device device) : device_(device) {
  if (device.is_cpu()) return;
  copy_stream_ = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

std::optional<c10::Stream> UploadLane::current_stream() const {
  if (device_.is_cpu()) return std::nullopt;
  return c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
}

void UploadLane::pace(c10::Stream consumer) {
  handovers_.emplace_back(device_.type()).record(consumer);
  if (handovers_.size() <= kMaxBatchesAhead) return;
  synchronize(handovers_.front());
  handovers_.pop_front();
}

Upload::Upload(UploadLane& lane, Slicing cut)
    : lane_(lane),
      cut_(std::move(cut)),
      reader_stream_(lane.current_stream()),
      copied_(lane.device().type()) {}

detail::Rows Upload::rows_to_keep(std::int64_t rows) {
  return cut_.keep ? cut_.keep(rows) : detail::Rows{.first = 0, .count = rows};
}

void Upload::cut(at::Tensor& tensor) {
  if (!cut_.keep || tensor.dim() == 0) return;
  if (cut_.dim >= tensor.dim() || cut_.dim < -tensor.dim()) {
    throw Error(
        "a tensor of shape {} has no dimension {} to be cut along. Scatter it by itself, along the "
        "dimension that holds its samples.",
        tensor.sizes().vec(), cut_.dim);
  }
  const auto [first, count] = cut_.keep(tensor.size(cut_.dim));
  tensor = tensor.layout() == at::kStrided ? tensor.narrow(cut_.dim, first, count)
                                           : tensor.narrow_copy(cut_.dim, first, count);
}

void Upload::place(at::Tensor& tensor) {
  if (!tensor.defined()) return;
  cut(tensor);
  const auto& copy_stream = lane_.copy_stream();
  if (tensor.device() == lane_.device()) {
    if (copy_stream && tensor.has_storage()) on_device_.push_back(tensor);
  } else if (copy_stream && tensor.is_cpu() && tensor.layout() == at::kStrided &&
             !tensor.requires_grad()) {
    const at::Tensor pinned = staged(tensor);
    const c10::StreamGuard beside_compute(*copy_stream);
    tensor = pinned.to(lane_.device(), /*non_blocking=*/true);
    copied_.record(*copy_stream);
    on_device_.push_back(tensor);
  } else {
    place_on_arrival([&tensor](c10::Device device) { tensor = tensor.to(device); });
  }
}

void Upload::place_on_arrival(std::function<void(c10::Device)> move) {
  late_moves_.push_back(std::move(move));
}

void Upload::hand_over() {
  if (const auto consumer = lane_.current_stream(); consumer && reader_stream_) {
    lane_.pace(*consumer);
    copied_.block(*consumer);
    if (*reader_stream_ != *consumer) {  // The dataset may have made tensors on the device itself.
      c10::Event read(consumer->device_type());
      read.record(*reader_stream_);
      read.block(*consumer);
    }
    // The allocator orders reuse only within the stream that allocated. Without this, the next
    // copy could land in a batch that the host has dropped and the device has yet to read.
    const c10::impl::VirtualGuardImpl streams(consumer->device_type());
    for (const at::Tensor& tensor : std::exchange(on_device_, {})) {
      streams.recordDataPtrOnStream(tensor.storage().data_ptr(), *consumer);
    }
  }
  for (const auto& move : std::exchange(late_moves_, {})) move(lane_.device());
}

}  // namespace ddplaunch
