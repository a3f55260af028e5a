#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "common/settings.h"
#include "worker/comm/process_group.h"

namespace ddplaunch {

// Runs LibTorch's profiler over some steps, and has rank 0 write one timeline for all ranks.
class Profile {
 public:
  Profile(const ProcessGroup& group, const Settings& settings);

  // Collective. For the end of each step, and with 0 for the trainer's start.
  void on_step(std::int64_t step);
  // Collective. Writes what there is, if the trainer has ended early.
  void finish();

 private:
  struct Boundary {
    std::int64_t step;  // The step that ends here.
    std::uint64_t time_ns;
  };

  void start(std::int64_t step);
  void stop_and_write();
  std::string take_events() const;

  const ProcessGroup& group_;
  std::optional<ProfiledSteps> wanted_;  // Set until the profile has been written.
  std::filesystem::path directory_;
  std::int64_t steps_seen_ = 0;
  std::vector<Boundary> boundaries_;  // Empty unless the profiler is running.
  std::thread::id thread_;
};

}  // namespace ddplaunch
