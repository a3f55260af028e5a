#include "common/rank_sources.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>

#include "common/error.h"
#include "common/log.h"
#include "common/network.h"
#include "common/slurm.h"
#include "common/units.h"

namespace ddplaunch {
namespace {

constexpr int kMaxRanks = std::numeric_limits<int>::max();
constexpr std::uint16_t kDefaultMasterPort = 29500;

// The variables of one kind of launcher.
struct RankSource {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
  const char* job;  // Its value is the same for all ranks of a job, and differs between jobs.

  bool differs(const Variables& one, const Variables& other) const {
    return std::ranges::any_of(std::array{rank, size, local_rank, job}, [&](const char* name) {
      return find_variable(one, name) != find_variable(other, name);
    });
  }
};

// If one process has set several of these groups, the first group wins. srun also sets PMI's
// variables, and a script that sets RANK does so on purpose.
constexpr auto kRankSources = std::to_array<RankSource>({
    {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"},
    {"HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE",
     "HOROVOD_GLOO_RENDEZVOUS_PORT"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE",
     "SLURM_STEP_ID"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "PMI_KVSNAME"},
});
constexpr const RankSource* kOurSource = kRankSources.data();
constexpr const RankSource* kSlurmSource = &kRankSources[3];

// The variables of the launcher that is nearest in the process tree. Null if there is none.
const RankSource* innermost(const Variables& variables, const Ancestry& ancestry) {
  std::vector<const RankSource*> present;
  for (const RankSource& source : kRankSources) {
    const bool is_half_set = &source == kOurSource && find_variable(variables, source.rank);
    if (is_half_set || find_variable(variables, source.size)) present.push_back(&source);
  }
  while (present.size() > 1 && ancestry) {
    const auto inherited = ancestry();
    if (!inherited) break;
    for (const RankSource* source : present) {
      if (source->differs(variables, *inherited)) return source;
    }
  }
  return present.empty() ? nullptr : present[0];
}

class RankReader {
 public:
  RankReader(const Variables& variables, const RankSource& source)
      : variables_(variables), source_(source) {}

  RankInfo read() const {
    if (&source_ == kSlurmSource) return from_slurm();
    RankInfo info;
    info.world_size = number(source_.size, 1, kMaxRanks);
    info.rank = number(source_.rank, 0, info.world_size - 1);
    if (info.world_size == 1) return info;
    // No default value: every rank of a node would then take GPU 0.
    info.local_rank = number(source_.local_rank, 0, info.world_size - 1);
    info.local_world_size = &source_ != kOurSource || has(source_.local_size)
                                ? number(source_.local_size, info.local_rank + 1, info.world_size)
                                : info.world_size;
    if (&source_ != kOurSource) {
      info.job = find_variable(variables_, source_.job).value_or("");
      return with_master_endpoint(info, "");
    }
    info.master_addr = normalized(text("MASTER_ADDR"));
    info.master_port = static_cast<std::uint16_t>(number("MASTER_PORT", 1, 65535));
    const auto agent_store = find_variable(variables_, kAgentStoreVariable);
    info.launcher_serves_store = agent_store == "True" || agent_store == "1";
    if (has("TORCHELASTIC_RESTART_COUNT")) {
      info.restart_count = number("TORCHELASTIC_RESTART_COUNT", 0, kMaxRanks);
    }
    info.job_uid = find_variable(variables_, kJobUidVariable).value_or("");
    return info;
  }

 private:
  RankInfo from_slurm() const {
    const auto task = find_slurm_task(variables_);
    if (!task) {
      if (const auto doubt = doubt_about_slurm(variables_)) log_warning(*doubt);
      return {};
    }
    RankInfo info;
    info.rank = task->task;
    info.world_size = task->tasks;
    info.local_rank = task->local_task;
    info.local_world_size = task->local_tasks;
    info.job = task->step;
    return with_master_endpoint(info, task->hosts[0]);
  }

  RankInfo with_master_endpoint(RankInfo info, const std::string& first_host) const {
    const std::string otherwise =
        info.local_world_size == info.world_size ? kLoopbackAddress : first_host;
    info.master_addr = normalized(find_variable(variables_, "MASTER_ADDR").value_or(otherwise));
    if (info.master_addr.empty()) {
      throw Error(kExitUsage,
                  "{} is {} and {} is {}, so the job spans hosts, but MASTER_ADDR is not set. Set "
                  "it to rank 0's host for all ranks, as with mpirun -x MASTER_ADDR=HOST.",
                  source_.size, info.world_size, source_.local_size, info.local_world_size);
    }
    info.master_port = info.job.empty() ? kDefaultMasterPort : ports_of_job(info.job)[0];
    if (has("MASTER_PORT")) {
      info.master_port = static_cast<std::uint16_t>(number("MASTER_PORT", 1, 65535));
    }
    return info;
  }

  bool has(const char* name) const { return find_variable(variables_, name).has_value(); }

  std::string text(const char* name) const {
    if (auto value = find_variable(variables_, name)) return *value;
    throw Error(
        kExitUsage,
        "{} is not set, but other variables say that this worker is part of a job. Set RANK, "
        "WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT, or start it with ddplaunch.",
        name);
  }

  int number(const char* name, int min, int max) const {
    return parse_integer(text(name), name, min, max);
  }

  const Variables& variables_;
  const RankSource& source_;
};

}  // namespace

Ancestry own_ancestry() {
  return [pid = getppid()]() mutable -> std::optional<Variables> {
    std::ifstream entries(fmt::format("/proc/{}/environ", pid));
    if (!entries) return std::nullopt;
    Variables variables;
    for (std::string name, value;
         std::getline(entries, name, '=') && std::getline(entries, value, '\0');) {
      variables.emplace(name, value);
    }
    std::ifstream status(fmt::format("/proc/{}/status", pid));
    pid = 0;
    for (std::string line; std::getline(status, line);) {
      if (line.starts_with("PPid:")) pid = std::stoi(line.substr(sizeof "PPid:"));
    }
    return variables;
  };
}

RankInfo read_rank_info(const Variables& variables, const Ancestry& ancestry) {
  const RankSource* source = innermost(variables, ancestry);
  return source != nullptr ? RankReader(variables, *source).read() : RankInfo();
}

}  // namespace ddplaunch
