#include "common/settings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/erase.hpp>
#include <limits>

#include "common/error.h"
#include "common/units.h"

namespace ddplaunch {
namespace {

// In the order of the enumerators.
constexpr std::array<std::string_view, 3> kDeviceNames{"auto", "cpu", "cuda"};
constexpr std::array<std::string_view, 4> kBackendNames{"auto", "nccl", "gloo", "shm"};

constexpr int kMaxDeviceIndex = 127;     // LibTorch stores a device index in a signed byte.
constexpr int kMaxProfiledSteps = 1000;  // The profiler keeps all events in memory.

DeviceKind device_served_by(const Settings& settings) {
  if (settings.backend == BackendKind::kAuto || settings.backend == BackendKind::kGloo) {
    return settings.device;
  }
  const auto served = settings.backend == BackendKind::kNccl ? DeviceKind::kCuda : DeviceKind::kCpu;
  if (settings.device != DeviceKind::kAuto && settings.device != served) {
    throw Error(kExitUsage,
                "--backend {} works only with --device {}, not {}. Leave --backend out to get the "
                "right one.",
                name_of(settings.backend), name_of(served), name_of(settings.device));
  }
  return served;
}

}  // namespace

DeviceKind parse_device(std::string_view text, std::string_view source) {
  if (text.find_first_of("0123456789") != std::string_view::npos) {
    throw Error(kExitUsage,
                "{} is '{}', but it must be one of: {}. To choose GPUs by number, use --devices.",
                source, text, fmt::join(kDeviceNames, ", "));
  }
  return static_cast<DeviceKind>(
      parse_choice(text, source, {kDeviceNames.begin(), kDeviceNames.end()}));
}

BackendKind parse_backend(std::string_view text, std::string_view source) {
  return static_cast<BackendKind>(
      parse_choice(text, source, {kBackendNames.begin(), kBackendNames.end()}));
}

int parse_steps(std::string_view text, std::string_view source) {
  return parse_integer(text, source, 1, std::numeric_limits<int>::max());
}

int parse_percent(std::string_view text, std::string_view source) {
  std::string number = normalized(text);
  if (number.ends_with('%')) number.pop_back();
  return number == "off" ? 0 : parse_integer(number, source, 0, 100);
}

int parse_gpus_per_rank(std::string_view text, std::string_view source) {
  return parse_integer(text, source, 1, kMaxDeviceIndex);
}

std::vector<int> parse_devices(std::string_view text, std::string_view source) {
  const std::string entry_source = fmt::format("an entry of {}", source);
  const auto number = [&](std::string_view digits, int min) {
    return parse_integer(digits, entry_source, min, kMaxDeviceIndex);
  };
  std::vector<int> devices;
  for (const std::string& entry : split_list(boost::erase_all_copy(normalized(text), "cuda:"))) {
    const auto dash = entry.find('-', 1);
    const int first = number(entry.substr(0, dash), 0);
    const int last = dash == std::string::npos ? first : number(entry.substr(dash + 1), first);
    for (int device = first; device <= last; ++device) {
      if (std::ranges::count(devices, device) > 0) {
        throw Error(kExitUsage,
                    "{} lists GPU {} twice, but each rank needs a GPU of its own. List it once.",
                    source, device);
      }
      devices.push_back(device);
    }
  }
  if (devices.empty()) throw Error(kExitUsage, "{} is empty. List GPUs, as in 2,3.", source);
  return devices;
}

ProfiledSteps parse_profiled_steps(std::string_view text, std::string_view source) {
  const std::string word = normalized(text);
  const std::string what = fmt::format("{} (a count, or a range as in 100-104)", source);
  const auto dash = word.find('-', 1);
  if (dash == std::string::npos) {
    return {.first = std::nullopt, .count = parse_integer(word, what, 1, kMaxProfiledSteps)};
  }
  const int first = parse_integer(word.substr(0, dash), what, 1,
                                  std::numeric_limits<int>::max() - kMaxProfiledSteps);
  const int last = parse_integer(word.substr(dash + 1), fmt::format("the last step of {}", source),
                                 first, first + kMaxProfiledSteps - 1);
  return {.first = first, .count = last - first + 1};
}

std::string format_profiled_steps(const ProfiledSteps& steps) {
  return steps.first ? fmt::format("{}-{}", *steps.first, *steps.first + steps.count - 1)
                     : std::to_string(steps.count);
}

std::string_view name_of(DeviceKind device) {
  return kDeviceNames.at(static_cast<std::size_t>(device));
}

std::string_view name_of(BackendKind backend) {
  return kBackendNames.at(static_cast<std::size_t>(backend));
}

DeviceKind device_implied_by(const Settings& settings) {
  const DeviceKind device = device_served_by(settings);
  if (settings.devices.empty() && settings.gpus_per_rank == 1) return device;
  if (device == DeviceKind::kCpu) {
    throw Error(kExitUsage, "{} is about GPUs, but {} asks for CPUs. Leave one of them out.",
                settings.devices.empty() ? "--gpus-per-rank" : "--devices",
                settings.device == DeviceKind::kCpu ? "--device cpu" : "--backend shm");
  }
  return DeviceKind::kCuda;
}

}  // namespace ddplaunch
