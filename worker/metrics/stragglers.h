#pragma once

#include <string>
#include <vector>

namespace ddplaunch {

// Finds ranks that stay slower than their peers.
class Stragglers {
 public:
  // One rank's time since the last call, without its waits for other ranks.
  struct Period {
    double host_seconds = 0;
    double device_seconds = 0;  // The time in which the host waited for its device.
  };

  // Returns a warning for each rank that has now been slow for long enough, once.
  std::vector<std::string> add(const std::vector<Period>& periods);

 private:
  struct Streak {
    int periods = 0;
    double own_seconds = 0;
    double typical_seconds = 0;
    bool warned = false;
  };

  std::vector<Streak> streaks_;
};

}  // namespace ddplaunch
