#pragma once

#include <c10/core/Device.h>

#include <string>

#include "common/settings.h"

namespace ddplaunch {

struct PinnedDevice {
  c10::Device device;
  std::string reason;  // Why a device of this kind, for the user.
};

// Chooses this rank's device and makes it current. Anything that touches an accelerator before
// this call touches device 0. Throws a usage Error if there is no device for `local_rank`.
PinnedDevice pin_device(const Settings& settings, int local_rank);

// Every new thread starts on device 0, where merely pinning memory or dropping an event can make a
// context. The first call on a thread that is still there moves it to `device`.
void adopt_thread(c10::Device device);

}  // namespace ddplaunch
