#include "common/environment.h"

#include <fmt/ranges.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <string_view>

#include "common/units.h"

namespace ddplaunch {
namespace {

constexpr const char* kDeviceVariable = "DDPLAUNCH_DEVICE";
constexpr const char* kBackendVariable = "DDPLAUNCH_BACKEND";
constexpr const char* kTimeoutVariable = "DDPLAUNCH_COLLECTIVE_TIMEOUT";
constexpr const char* kLogEveryVariable = "DDPLAUNCH_LOG_EVERY";
constexpr const char* kDevicesVariable = "DDPLAUNCH_DEVICES";
constexpr const char* kStrictVariable = "DDPLAUNCH_STRICT_PLACEMENT";
constexpr const char* kGpusPerRankVariable = "DDPLAUNCH_GPUS_PER_RANK";
constexpr const char* kMaxStepsVariable = "DDPLAUNCH_MAX_STEPS";
constexpr const char* kProfileVariable = "DDPLAUNCH_PROFILE";
constexpr const char* kDeterministicVariable = "DDPLAUNCH_DETERMINISTIC";

}  // namespace

Variables process_environment() {
  Variables variables;
  for (const char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (const auto equals = text.find('='); equals != std::string_view::npos) {
      variables.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return variables;
}

std::string host_name() {
  utsname system{};
  uname(&system);
  return system.nodename;
}

std::optional<std::string> find_variable(const Variables& variables, const std::string& name) {
  const auto found = variables.find(name);
  if (found == variables.end() || found->second.empty()) return std::nullopt;
  return found->second;
}

void write_rank_info(const RankInfo& info, Variables& variables) {
  variables["RANK"] = std::to_string(info.rank);
  variables["WORLD_SIZE"] = std::to_string(info.world_size);
  variables["LOCAL_RANK"] = std::to_string(info.local_rank);
  variables["LOCAL_WORLD_SIZE"] = std::to_string(info.local_world_size);
  variables["MASTER_ADDR"] = info.master_addr;
  variables["MASTER_PORT"] = std::to_string(info.master_port);
  variables[kAgentStoreVariable] = info.launcher_serves_store ? "True" : "False";
  variables["TORCHELASTIC_RESTART_COUNT"] = std::to_string(info.restart_count);
}

void write_settings(const Settings& settings, Variables& variables) {
  variables[kDeviceVariable] = name_of(settings.device);
  variables[kBackendVariable] = name_of(settings.backend);
  variables[kTimeoutVariable] = fmt::format("{}ms", settings.collective_timeout.count());
  variables[kDevicesVariable] = fmt::format("{}", fmt::join(settings.devices, ","));
  variables[kGpusPerRankVariable] = std::to_string(settings.gpus_per_rank);
  variables[kStrictVariable] = settings.strict_placement ? "1" : "0";
  variables[kDeterministicVariable] = settings.deterministic ? "1" : "0";
  variables[kSnapshotPercentVariable] = std::to_string(settings.snapshot_percent);
  if (settings.log_every_steps) {
    variables[kLogEveryVariable] = std::to_string(*settings.log_every_steps);
  }
  if (settings.max_steps) variables[kMaxStepsVariable] = std::to_string(*settings.max_steps);
  if (settings.profile) variables[kProfileVariable] = format_profiled_steps(*settings.profile);
  if (!settings.log_dir.empty()) variables[kLogDirVariable] = settings.log_dir;
}

Settings read_settings(const Variables& variables) {
  Settings settings;
  const auto read = [&](const char* name, auto parse, auto& setting) {
    if (const auto text = find_variable(variables, name)) setting = parse(*text, name);
  };
  read(kDeviceVariable, parse_device, settings.device);
  read(kBackendVariable, parse_backend, settings.backend);
  read(kTimeoutVariable, parse_duration, settings.collective_timeout);
  read(kLogEveryVariable, parse_steps, settings.log_every_steps);
  read(kMaxStepsVariable, parse_steps, settings.max_steps);
  read(kDevicesVariable, parse_devices, settings.devices);
  read(kGpusPerRankVariable, parse_gpus_per_rank, settings.gpus_per_rank);
  read(kStrictVariable, parse_switch, settings.strict_placement);
  read(kDeterministicVariable, parse_switch, settings.deterministic);
  read(kSnapshotPercentVariable, parse_percent, settings.snapshot_percent);
  read(kProfileVariable, parse_profiled_steps, settings.profile);
  settings.log_dir = find_variable(variables, kLogDirVariable).value_or("");
  if (settings.log_dir == "/dev/null") settings.log_dir.clear();
  return settings;
}

}  // namespace ddplaunch
