#pragma once

#include <array>
#include <chrono>
#include <cstdint>

#include "worker/status/status_reporter.h"

namespace ddplaunch {

// Measures where the training thread's time goes. Every moment belongs to one phase.
class PhaseTimer {
 public:
  enum Phase : std::uint8_t { kSetUp, kData, kCompute, kWaiting, kSaving };
  using Seconds = std::array<double, 5>;

  // While a Scope lives, all time belongs to its phase, waits for other ranks included. A wait for
  // the device counts as compute, because the device is still working on earlier steps.
  class Scope {
   public:
    Scope(PhaseTimer& timer, Phase phase) : timer_(timer), earlier_(timer.switch_to(phase)) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { timer_.switch_to(earlier_); }

   private:
    PhaseTimer& timer_;
    Phase earlier_;
  };

  explicit PhaseTimer(const StatusReporter& status) : status_(status) {}

  // For the first batch or backward, whichever comes first.
  void end_set_up();
  Seconds read();

 private:
  // Returns the previous phase.
  Phase switch_to(Phase phase);

  const StatusReporter& status_;
  Phase phase_ = kSetUp;
  Seconds seconds_{};
  std::chrono::steady_clock::time_point since_ = std::chrono::steady_clock::now();
  std::chrono::nanoseconds waited_before_{};
  std::chrono::nanoseconds waited_for_device_before_{};
};

}  // namespace ddplaunch
