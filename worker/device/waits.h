#pragma once

#include <c10/core/Device.h>
#include <c10/core/Event.h>

#include <chrono>

// The host's waits for its device. They are timed, because that time is the device's work, and not
// the work of the code that happens to wait.
namespace ddplaunch {

// Blocks until all work that is queued on `device` is done.
void synchronize(c10::Device device);
// The same for the current stream alone. Call it before reading a tensor of that device.
void synchronize_stream(c10::Device device);
void synchronize(const c10::Event& event);

// The total of these waits in this process.
std::chrono::nanoseconds time_waited_for_device();

}  // namespace ddplaunch
