#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ddplaunch {

enum class DeviceKind : std::uint8_t { kAuto, kCpu, kCuda };
enum class BackendKind : std::uint8_t { kAuto, kNccl, kGloo, kShm };

struct ProfiledSteps {
  std::optional<std::int64_t> first;  // Unset: start after the run has warmed up.
  int count = 0;

  bool operator==(const ProfiledSteps&) const = default;
};

// The choices that all ranks of a job share.
struct Settings {
  DeviceKind device = DeviceKind::kAuto;
  BackendKind backend = BackendKind::kAuto;
  std::chrono::milliseconds collective_timeout = std::chrono::minutes(30);
  std::optional<int> log_every_steps;  // Unset: every few seconds.
  std::vector<int> devices{};          // Each local rank's GPU. Empty: rank N takes GPU N.
  bool strict_placement = false;
  int gpus_per_rank = 1;
  std::optional<int> max_steps{};
  std::optional<ProfiledSteps> profile{};
  std::string log_dir{};  // For metrics and the profile.
  bool deterministic = false;
  int snapshot_percent = 3;  // Of the time.

  bool operator==(const Settings&) const = default;
};

// `source` names the flag or variable, for the usage Error.
DeviceKind parse_device(std::string_view text, std::string_view source);
BackendKind parse_backend(std::string_view text, std::string_view source);
int parse_steps(std::string_view text, std::string_view source);
// Accepts 3 and 3%, and off for 0.
int parse_percent(std::string_view text, std::string_view source);
int parse_gpus_per_rank(std::string_view text, std::string_view source);
// Accepts 2,3 and 0-3, with spaces, and with cuda: before a number.
std::vector<int> parse_devices(std::string_view text, std::string_view source);

// Accepts a count of steps, as in 5, or a range of step numbers, as in 100-104.
ProfiledSteps parse_profiled_steps(std::string_view text, std::string_view source);
std::string format_profiled_steps(const ProfiledSteps& steps);

std::string_view name_of(DeviceKind device);
std::string_view name_of(BackendKind backend);

// Resolves an automatic `device` from the list of GPUs, or from a backend that supports only one
// kind of device. Throws a usage Error if the settings contradict each other.
DeviceKind device_implied_by(const Settings& settings);

}  // namespace ddplaunch
