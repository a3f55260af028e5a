#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "common/settings.h"

// The contract between a launcher and its workers: who writes which variable, and who reads it.
namespace ddplaunch {

using Variables = std::map<std::string, std::string>;

// The numbers of the file descriptors that a worker inherits from the launcher.
inline constexpr const char* kStoreFdVariable = "DDPLAUNCH_STORE_FD";
inline constexpr const char* kReportFdVariable = "DDPLAUNCH_REPORT_FD";
inline constexpr const char* kProgressFdVariable = "DDPLAUNCH_PROGRESS_FD";
inline constexpr const char* kSnapshotFdVariable = "DDPLAUNCH_SNAPSHOT_FD";
inline constexpr std::array kFdVariables{kStoreFdVariable, kReportFdVariable, kProgressFdVariable,
                                         kSnapshotFdVariable};
// A standby gets only this one. The others arrive on it.
inline constexpr const char* kStandbyFdVariable = "DDPLAUNCH_STANDBY_FD";

// Set for the rank that must wait for a debugger.
inline constexpr const char* kDebugVariable = "DDPLAUNCH_AWAIT_DEBUGGER";
inline constexpr const char* kJobIdVariable = "DDPLAUNCH_JOB_ID";
// Unlike the job's id, this is equal on all nodes, and no other run has it.
inline constexpr const char* kJobUidVariable = "DDPLAUNCH_JOB_UID";
inline constexpr const char* kSnapshotPercentVariable = "DDPLAUNCH_SNAPSHOT_PERCENT";
inline constexpr const char* kAgentStoreVariable = "TORCHELASTIC_USE_AGENT_STORE";
inline constexpr const char* kRunIdVariable = "TORCHELASTIC_RUN_ID";
inline constexpr const char* kLogDirVariable = "DDPLAUNCH_LOG_DIR";
inline constexpr const char* kSecretVariable = "DDPLAUNCH_SECRET";
// The address at which other nodes reach this one. Default: found by the route to MASTER_ADDR.
inline constexpr const char* kLocalAddressVariable = "DDPLAUNCH_LOCAL_ADDR";
inline constexpr const char* kErrorFileVariable = "TORCHELASTIC_ERROR_FILE";
inline constexpr const char* kVisibleGpusVariable = "CUDA_VISIBLE_DEVICES";
inline constexpr const char* kThreadsVariable = "OMP_NUM_THREADS";

// One process's place in a job. The defaults describe a world of one.
struct RankInfo {
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;
  int local_world_size = 1;
  std::string master_addr;
  std::uint16_t master_port = 0;
  bool launcher_serves_store = false;  // As under torchrun. If false, rank 0 serves the store.
  int restart_count = 0;
  std::string job{};  // The scheduler's name for the job, if the port is derived from it.
  std::string job_uid{};

  bool operator==(const RankInfo&) const = default;
};

Variables process_environment();
std::string host_name();

// An empty variable counts as unset.
std::optional<std::string> find_variable(const Variables& variables, const std::string& name);

void write_rank_info(const RankInfo& info, Variables& variables);
void write_settings(const Settings& settings, Variables& variables);

// Throws a usage Error that names a malformed variable.
Settings read_settings(const Variables& variables);

}  // namespace ddplaunch
