#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <optional>
#include <vector>

// Copies of small tensors for which the host does not wait.
namespace ddplaunch {

// A tensor on its way to the host. A tensor that is there already has arrived at once.
class Download {
 public:
  explicit Download(const at::Tensor& tensor);

  bool has_arrived() const { return !arrived_ || arrived_->query(); }
  // Waits, unless it has arrived.
  const at::Tensor& values() const;

 private:
  at::Tensor values_;
  std::optional<c10::Event> arrived_;
};

// The numbers as doubles. A graph that is being captured gets them as constants.
at::Tensor upload(const std::vector<double>& numbers, c10::Device device);

// Reads a tensor's only value. The wait for its device is timed.
double read_number(const at::Tensor& tensor);

}  // namespace ddplaunch
