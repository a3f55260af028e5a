#include "worker/data/upload.h"

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/StreamGuard.h>
#include <fmt/ranges.h>

#include <utility>

#include "common/error.h"
#include "worker/compat/tensors.h"
#include "worker/data/batch_sampler.h"
#include "worker/device/device.h"

namespace ddplaunch {
namespace {

// Enough that the device still has work while the host waits.
constexpr std::size_t kMaxBatchesAhead = 3;

// Only a copy from pinned memory is asynchronous. We always pin a copy of our own, as a dataset may
// overwrite its tensor meanwhile. LibTorch keeps our copy alive until the transfer is done.
at::Tensor staged(const at::Tensor& tensor) {
  return at::empty_like(tensor, tensor.options().pinned_memory(true)).copy_(tensor);
}

}  // namespace

UploadStream::UploadStream(c10::Device device) : device_(device) {
  if (device.is_cpu()) return;
  copy_stream_ = new_side_stream(device);
}

std::optional<c10::Stream> UploadStream::current_stream() const {
  if (device_.is_cpu()) return std::nullopt;
  return at::accelerator::getCurrentStream(device_.index());
}

void UploadStream::limit_batches_ahead(c10::Stream consumer) {
  deliveries_.emplace_back(device_.type()).record(consumer);
  if (deliveries_.size() <= kMaxBatchesAhead) return;
  synchronize(deliveries_.front());
  deliveries_.pop_front();
}

Upload::Upload(UploadStream& uploads, Slicing slicing)
    : uploads_(uploads),
      slicing_(std::move(slicing)),
      reader_stream_(uploads.current_stream()),
      copied_(uploads.device().type()) {}

detail::Rows Upload::rows_to_keep(std::int64_t rows) {
  return slicing_.keep ? slicing_.keep(rows) : detail::Rows{.first = 0, .count = rows};
}

void Upload::slice(at::Tensor& tensor) {
  if (!slicing_.keep || tensor.dim() == 0) return;
  if (slicing_.dim >= tensor.dim() || slicing_.dim < -tensor.dim()) {
    throw Error(
        "a tensor of shape {} has no dimension {} to be cut along. Scatter it by itself, along the "
        "dimension that holds its samples.",
        tensor.sizes().vec(), slicing_.dim);
  }
  const auto [first, count] = slicing_.keep(tensor.size(slicing_.dim));
  tensor = tensor.layout() == at::kStrided ? tensor.narrow(slicing_.dim, first, count)
                                           : tensor.narrow_copy(slicing_.dim, first, count);
}

void Upload::place(at::Tensor& tensor) {
  if (!tensor.defined()) return;
  slice(tensor);
  const auto& copy_stream = uploads_.copy_stream();
  if (tensor.device() == uploads_.device()) {
    if (copy_stream && tensor.has_storage()) on_device_.push_back(tensor);
  } else if (copy_stream && tensor.is_cpu() && tensor.layout() == at::kStrided &&
             !tensor.requires_grad()) {
    const at::Tensor pinned = staged(tensor);
    const c10::StreamGuard beside_compute(*copy_stream);
    tensor = pinned.to(uploads_.device(), /*non_blocking=*/true);
    copied_.record(*copy_stream);
    on_device_.push_back(tensor);
  } else {
    place_on_arrival([&tensor](c10::Device device) { tensor = tensor.to(device); });
  }
}

void Upload::place_on_arrival(std::function<void(c10::Device)> move) {
  late_moves_.push_back(std::move(move));
}

void Upload::finish() {
  if (const auto consumer = uploads_.current_stream(); consumer && reader_stream_) {
    uploads_.limit_batches_ahead(*consumer);
    copied_.block(*consumer);
    if (*reader_stream_ != *consumer) {  // The dataset may have made tensors on the device itself.
      c10::Event read(consumer->device_type());
      read.record(*reader_stream_);
      read.block(*consumer);
    }
    // The allocator orders reuse only within the allocating stream. Without this, the next copy
    // could overwrite a batch that the host has dropped and that the device has not read yet.
    for (const at::Tensor& tensor : std::exchange(on_device_, {})) record_stream(tensor, *consumer);
  }
  for (const auto& move : std::exchange(late_moves_, {})) move(uploads_.device());
}

Slice scatter(int own_rank, int world_size, UploadStream& uploads, std::int64_t dim,
              const std::function<void(detail::Placer&)>& visit) {
  std::optional<std::int64_t> batch_size;
  const auto own_rows = [&](std::int64_t samples) {
    if (batch_size && *batch_size != samples) {
      throw Error(
          "ctx.scatter's batch has parts with {} and with {} samples along dimension {}, whose "
          "slices would not match. Scatter them one by one, or leave out what is not a sample's.",
          *batch_size, samples, dim);
    }
    batch_size = samples;
    const auto start = [&](int rank) {
      return static_cast<std::int64_t>(
          slice_start(static_cast<std::size_t>(samples), rank, world_size));
    };
    return detail::Rows{.first = start(own_rank), .count = start(own_rank + 1) - start(own_rank)};
  };
  Upload upload(uploads, {.dim = dim, .keep = own_rows});
  visit(upload);
  upload.finish();
  const std::int64_t samples = batch_size.value_or(0);
  return {.samples = static_cast<std::size_t>(own_rows(samples).count),
          .global_samples = static_cast<std::size_t>(samples)};
}

}  // namespace ddplaunch
