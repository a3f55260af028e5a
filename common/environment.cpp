#include "common/environment.h"

#include <fmt/ranges.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <limits>
#include <string_view>

#include "common/error.h"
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
constexpr int kNoLimit = std::numeric_limits<int>::max();

std::string required(const Variables& variables, const std::string& name) {
  if (auto value = find_variable(variables, name)) return *value;
  throw Error(kExitUsage,
              "{} is not set, but other variables say that this worker is part of a job. Set RANK, "
              "WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT, or start it with ddplaunch.",
              name);
}

// Each task would otherwise train alone as rank 0, and nothing would say so.
void refuse_unranked_tasks(const Variables& variables) {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const auto tasks = find_variable(variables, name); tasks && *tasks != "1") {
      throw Error(kExitUsage,
                  "{} is {}, but RANK and WORLD_SIZE are not set, so each task would train alone. "
                  "Set them for each task, or start the job with ddplaunch.",
                  name, *tasks);
    }
  }
}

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
  variables["TORCHELASTIC_USE_AGENT_STORE"] = info.launcher_serves_store ? "True" : "False";
  variables["TORCHELASTIC_RESTART_COUNT"] = std::to_string(info.restart_count);
}

RankInfo read_rank_info(const Variables& variables) {
  if (!find_variable(variables, "RANK") && !find_variable(variables, "WORLD_SIZE")) {
    refuse_unranked_tasks(variables);
    return {};
  }
  const auto number = [&](const char* name, int min, int max) {
    return parse_integer(required(variables, name), name, min, max);
  };
  const auto number_or = [&](const char* name, int min, int max, int otherwise) {
    return find_variable(variables, name) ? number(name, min, max) : otherwise;
  };
  RankInfo info;
  info.world_size = number("WORLD_SIZE", 1, kNoLimit);
  info.rank = number("RANK", 0, info.world_size - 1);
  if (info.world_size == 1) return info;

  // No default: with one, every rank of a node would take GPU 0.
  info.local_rank = number("LOCAL_RANK", 0, info.world_size - 1);
  info.local_world_size =
      number_or("LOCAL_WORLD_SIZE", info.local_rank + 1, info.world_size, info.world_size);
  info.master_addr = normalized(required(variables, "MASTER_ADDR"));
  info.master_port = static_cast<std::uint16_t>(number("MASTER_PORT", 1, 65535));
  info.launcher_serves_store = find_variable(variables, "TORCHELASTIC_USE_AGENT_STORE") == "True";
  info.restart_count = number_or("TORCHELASTIC_RESTART_COUNT", 0, kNoLimit, 0);
  return info;
}

void write_settings(const Settings& settings, Variables& variables) {
  variables[kDeviceVariable] = name_of(settings.device);
  variables[kBackendVariable] = name_of(settings.backend);
  variables[kTimeoutVariable] = fmt::format("{}ms", settings.collective_timeout.count());
  variables[kDevicesVariable] = fmt::format("{}", fmt::join(settings.devices, ","));
  variables[kGpusPerRankVariable] = std::to_string(settings.gpus_per_rank);
  variables[kStrictVariable] = settings.strict_placement ? "1" : "0";
  if (settings.log_every_steps) {
    variables[kLogEveryVariable] = std::to_string(*settings.log_every_steps);
  }
  if (settings.max_steps) variables[kMaxStepsVariable] = std::to_string(*settings.max_steps);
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
  return settings;
}

}  // namespace ddplaunch
