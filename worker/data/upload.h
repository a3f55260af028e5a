#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <ddplaunch/detail/batch_stream.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <vector>

namespace ddplaunch {

// The way from the host to a rank's device: a stream beside the one that computes.
class UploadLane {
 public:
  explicit UploadLane(c10::Device device);

  c10::Device device() const { return device_; }
  // Both are empty on the CPU.
  const std::optional<c10::Stream>& copy_stream() const { return copy_stream_; }
  std::optional<c10::Stream> current_stream() const;

  // Blocks while the device is several batches behind. Each of those holds its memory until the
  // device has used it, and a host that never waits could queue hundreds.
  void pace(c10::Stream consumer);

 private:
  c10::Device device_;
  std::optional<c10::Stream> copy_stream_;
  std::deque<c10::Event> handovers_;
};

// Which of a batch's samples, along `dim`, are this rank's.
struct Slicing {
  std::int64_t dim = 0;
  std::function<detail::Rows(std::int64_t samples)> keep{};  // Empty keeps all.
};

// One batch on its way. Any one thread places its parts, and then the training thread takes it.
class Upload final : public detail::Placer {
 public:
  Upload(UploadLane& lane, Slicing cut);

  void place(at::Tensor& tensor) override;
  detail::Rows rows_to_keep(std::int64_t rows) override;
  void place_on_arrival(std::function<void(c10::Device)> move) override;

  // Makes the batch safe to use on the calling thread's stream, without waiting for the copies.
  void hand_over();

 private:
  void cut(at::Tensor& tensor);

  UploadLane& lane_;
  Slicing cut_;
  std::optional<c10::Stream> reader_stream_;
  c10::Event copied_;
  std::vector<at::Tensor> on_device_;
  std::vector<std::function<void(c10::Device)>> late_moves_;
};

}  // namespace ddplaunch
