// Graphs as CUDA has them: a replay repeats the captured work on the same addresses.
//
// A capture runs its operators, as their results' shapes are needed, and then undoes their effects.

#include "tests/support/sim/simulator.h"

#if __has_include(<ATen/core/GraphImplInterface.h>)
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/GraphImplInterface.h>

#include <cstdlib>

namespace sim {
namespace {

class Graph final : public at::GraphImplInterface {
 public:
  explicit Graph(const at::GraphImplArgs& /*options*/) {}

  void capture_begin(at::MempoolId_t /*pool*/, at::GraphCaptureMode /*mode*/) override {
    undo_ = save_all_memory();
    random_state_ = at::detail::getDefaultCPUGenerator().get_state();
    running_capture() = &capture_;
  }

  void capture_end() override {
    running_capture() = nullptr;
    std::exchange(undo_, nullptr)();
    at::Generator(at::detail::getDefaultCPUGenerator()).set_state(random_state_);
  }

  // SIM_FAULT=replay leaves out the last piece of work.
  void replay() override {
    const char* fault = std::getenv("SIM_FAULT");
    const bool is_faulty = fault != nullptr && std::string_view(fault) == "replay";
    const c10::InferenceMode below_autograd;
    for (std::size_t index = 0; index + (is_faulty ? 1 : 0) < capture_.work.size(); ++index) {
      capture_.work[index]();
    }
  }

  void instantiate() override {}
  void reset() override { capture_ = {}; }
  at::MempoolId_t pool() const override { return {}; }
  void enable_debug_mode() override {}
  void debug_dump(const std::string& /*path*/) override {}

 private:
  Capture capture_;
  std::function<void()> undo_;
  at::Tensor random_state_;
};

// The name is looked up in capitals, once the device type has been named.
const at::RegistererGraphImplRegistry kRegistered(
    "SIM", at::GraphImplRegistry(), at::RegistererGraphImplRegistry::DefaultCreator<Graph>);

}  // namespace
}  // namespace sim
#endif

sim::Capture*& sim::running_capture() {
  static Capture* capture = nullptr;
  return capture;
}
