#include "worker/device/graph.h"

#include <c10/util/ScopeExit.h>

#include <atomic>
#include <exception>

namespace ddplaunch {
namespace {

std::atomic<bool> capture_is_running = false;  // Autograd's threads ask too.

}  // namespace

bool is_capturing() { return capture_is_running; }

void DeviceGraph::capture(const std::function<void()>& queue_work) {
  begin_capture();
  capture_is_running = true;
  const auto at_exit = c10::make_scope_exit([] { capture_is_running = false; });
  std::exception_ptr first_error;
  for (const auto& part : {queue_work, std::function([this] { end_capture(); })}) {
    try {
      part();
    } catch (...) {
      if (!first_error) first_error = std::current_exception();
    }
  }
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace ddplaunch
