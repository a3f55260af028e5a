#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <ddplaunch/detail/batch_stream.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "worker/data/current_slices.h"

namespace ddplaunch {

// A side stream that copies batches from the host while the main stream computes.
class UploadStream {
 public:
  explicit UploadStream(c10::Device device);

  c10::Device device() const { return device_; }
  // Both are empty on the CPU.
  const std::optional<c10::Stream>& copy_stream() const { return copy_stream_; }
  std::optional<c10::Stream> current_stream() const;

  // Blocks while the device is several batches behind. A batch holds its memory until the device
  // has used it, and a host that never waits could queue hundreds.
  void limit_batches_ahead(c10::Stream consumer);

 private:
  c10::Device device_;
  std::optional<c10::Stream> copy_stream_;
  std::deque<c10::Event> deliveries_;
};

// Which of a batch's samples, along `dim`, are this rank's.
struct Slicing {
  std::int64_t dim = 0;
  std::function<detail::Rows(std::int64_t samples)> keep{};  // If empty, all rows are kept.
};

// The upload of one batch. One thread places its parts, and the training thread then finishes it.
class Upload final : public detail::Placer {
 public:
  Upload(UploadStream& uploads, Slicing slicing);

  void place(at::Tensor& tensor) override;
  detail::Rows rows_to_keep(std::int64_t rows) override;
  void place_on_arrival(std::function<void(c10::Device)> move) override;

  // Makes the batch safe to use on the calling thread's stream, without waiting for the copies.
  void finish();

 private:
  void slice(at::Tensor& tensor);

  UploadStream& uploads_;
  Slicing slicing_;
  std::optional<c10::Stream> reader_stream_;
  c10::Event copied_;
  std::vector<at::Tensor> on_device_;
  std::vector<std::function<void(c10::Device)>> late_moves_;
};

// Cuts the parts that `visit` shows it to one rank's slice along `dim`, and uploads only that.
Slice scatter(int own_rank, int world_size, UploadStream& uploads, std::int64_t dim,
              const std::function<void(detail::Placer&)>& visit);

}  // namespace ddplaunch
