#include "worker/device/transfers.h"

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>

#include "worker/device/device.h"
#include "worker/device/graph.h"

namespace ddplaunch {

Download::Download(const at::Tensor& tensor) : values_(tensor) {
  if (tensor.is_cpu()) return;
  values_ = at::empty(tensor.sizes(), tensor.options().device(at::kCPU).pinned_memory(true));
  values_.copy_(tensor.detach(), /*non_blocking=*/true);
  arrived_.emplace(tensor.device().type())
      .record(at::accelerator::getCurrentStream(tensor.device().index()));
}

const at::Tensor& Download::values() const {
  if (arrived_) synchronize(*arrived_);
  return values_;
}

at::Tensor upload(const std::vector<double>& numbers, c10::Device device) {
  if (!is_capturing()) {
    const at::Tensor on_host = at::tensor(numbers, at::kDouble);
    return device.is_cpu() ? on_host : on_host.pin_memory().to(device, /*non_blocking=*/true);
  }
  // A replay would read host memory that has long been freed.
  std::vector<at::Tensor> each;
  each.reserve(numbers.size());
  for (const double number : numbers) {
    each.push_back(at::full({1}, number, at::device(device).dtype(at::kDouble)));
  }
  return at::cat(each);
}

double read_number(const at::Tensor& tensor) { return Download(tensor).values().item<double>(); }

}  // namespace ddplaunch
