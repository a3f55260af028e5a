#include <ATen/cuda/CUDAGraph.h>

#include "worker/device/graph.h"

namespace ddplaunch {
namespace {

class CudaGraph final : public DeviceGraph {
 public:
  void replay() override { graph_.replay(); }

 protected:
  // In the global mode, a query by NCCL's watchdog or by a loader's thread would end the capture.
  void begin_capture() override { graph_.capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal); }
  void end_capture() override { graph_.capture_end(); }

 private:
  at::cuda::CUDAGraph graph_;
};

}  // namespace

std::unique_ptr<DeviceGraph> DeviceGraph::make(c10::Device device) {
  return device.is_cuda() ? std::make_unique<CudaGraph>() : nullptr;
}

}  // namespace ddplaunch
