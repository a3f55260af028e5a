#pragma once

#include <c10/core/Event.h>

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <thread>

#include "worker/comm/lockstep.h"

namespace ddplaunch {

// Tells the launcher which collective this rank's GPU has yet to reach. The host queues work ahead
// of the GPU, so when one GPU hangs, the hosts' progress does not show which one it is.
class DeviceProgress {
 public:
  DeviceProgress(const Lockstep& lockstep, c10::Device device);

  // For a collective that the lockstep has begun, and whose input is queued on `device`.
  void note_call(std::uint64_t number, c10::Device device);

 private:
  struct PendingCall {
    std::uint64_t number;
    c10::Event input_is_ready;
  };

  void watch(const std::stop_token& stop, c10::Device device);

  const Lockstep& lockstep_;
  std::mutex mutex_;
  std::condition_variable_any stopping_;
  std::deque<PendingCall> pending_;
  std::jthread watcher_;  // The training thread cannot look while it is blocked.
};

}  // namespace ddplaunch
