#include "worker/device/graph.h"

// Later versions of LibTorch have graphs for any kind of device.
#if __has_include(<ATen/accelerator/Graph.h>)
#include <ATen/accelerator/Graph.h>

namespace ddplaunch {
namespace {

class AcceleratorGraph final : public DeviceGraph {
 public:
  void replay() override { graph_.replay(); }

 protected:
  void begin_capture() override { graph_.capture_begin({0, 0}, at::GraphCaptureMode::ThreadLocal); }
  void end_capture() override { graph_.capture_end(); }

 private:
  at::accelerator::Graph graph_;
};

}  // namespace

std::unique_ptr<DeviceGraph> DeviceGraph::make(c10::Device device) {
  return at::has_graph_impl(device.type()) ? std::make_unique<AcceleratorGraph>() : nullptr;
}

}  // namespace ddplaunch
#else
std::unique_ptr<ddplaunch::DeviceGraph> ddplaunch::DeviceGraph::make(c10::Device /*device*/) {
  return nullptr;
}
#endif
