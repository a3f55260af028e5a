#pragma once

#include <array>
#include <chrono>
#include <cstdint>

#include "worker/comm/lockstep.h"

namespace ddplaunch {

// Where the training thread's time goes. All of it is under one heading or another.
class TimeSheet {
 public:
  enum Heading : std::uint8_t { kSetUp, kData, kCompute, kWaiting, kSaving };
  using Seconds = std::array<double, 5>;

  // While one lives, all time goes under its heading, waits for other ranks too. A wait for the
  // device is compute, as the device is still working on earlier steps.
  class Entry {
   public:
    Entry(TimeSheet& sheet, Heading heading) : sheet_(sheet), earlier_(sheet.turn_to(heading)) {}
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() { sheet_.turn_to(earlier_); }

   private:
    TimeSheet& sheet_;
    Heading earlier_;
  };

  explicit TimeSheet(const Lockstep& lockstep) : lockstep_(lockstep) {}

  // For the first batch or backward, whichever comes first.
  void end_set_up();
  Seconds read();

 private:
  // Returns the heading until now.
  Heading turn_to(Heading heading);

  const Lockstep& lockstep_;
  Heading heading_ = kSetUp;
  Seconds seconds_{};
  std::chrono::steady_clock::time_point since_ = std::chrono::steady_clock::now();
  std::chrono::nanoseconds waited_before_{};
  std::chrono::nanoseconds waited_for_device_before_{};
};

}  // namespace ddplaunch
