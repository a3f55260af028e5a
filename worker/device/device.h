#pragma once

#include <c10/core/Device.h>
#include <c10/core/Event.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/settings.h"
#include "proto/messages.h"

namespace ddplaunch {

struct PinnedDevice {
  c10::Device device;
  std::string reason;  // Tells the user why this kind of device was chosen.
};

// Chooses this rank's device and makes it current. Anything that touches an accelerator before
// this call touches device 0. Throws a usage Error if there is no device for `local_rank`.
PinnedDevice pin_device(const Settings& settings, int local_rank);

// Every new thread starts on device 0, where even pinning memory or dropping an event can create a
// context. The first call on a thread moves it to `device`, if it is still on device 0.
void adopt_thread(c10::Device device);

// The host's waits for its device. They are timed, so that the time counts as the device's work.
// The first waits for all streams. Call the second before reading a tensor of that device.
void synchronize(c10::Device device);
void synchronize_stream(c10::Device device);
void synchronize(const c10::Event& event);
// The total time of these waits in this process.
std::chrono::nanoseconds time_waited_for_device();

// Looks for memory or a context on devices that are not this rank's, and creates neither itself.
class PlacementAudit {
 public:
  PlacementAudit(int rank, bool strict) : rank_(rank), strict_(strict) {}

  // Warns of each such device, and again only if its peak has grown. If strict, throws instead.
  // `when` completes a sentence, as "at exit" does.
  void run(const std::vector<c10::Device>& own, std::string_view when);

 private:
  int rank_;
  bool strict_;
  std::map<c10::DeviceIndex, std::int64_t> reported_bytes_;
};

// The most that this process's tensors have taken on `own`, and its largest resident size.
proto::PeakMemory peak_memory(const std::vector<c10::Device>& own);

}  // namespace ddplaunch
