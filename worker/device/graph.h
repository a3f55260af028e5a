#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <memory>

namespace ddplaunch {

// A CUDA graph, or its counterpart on another kind of device.
class DeviceGraph {
 public:
  // Null if the device has no graphs. It is defined in cuda_graph.cpp, or in cuda_graph_absent.cpp.
  static std::unique_ptr<DeviceGraph> make(c10::Device device);

  virtual ~DeviceGraph() = default;

  // Records the work that `queue_work` queues, and runs none of it. The current stream must not be
  // the default one.
  void capture(const std::function<void()>& queue_work);
  // Queues all of that work on the current stream.
  virtual void replay() = 0;

 protected:
  virtual void begin_capture() = 0;
  virtual void end_capture() = 0;
};

// Whether DeviceGraph::capture is running. Until it ends, nothing may wait for the work, or ask
// whether it is done.
bool is_capturing();

}  // namespace ddplaunch
