#include "common/cores.h"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <set>
#include <string>

#include "common/cgroups.h"

namespace ddplaunch {
namespace {

namespace fs = std::filesystem;

// Hardware threads of one core share its vector units, so they count once.
int physical_cores_in_affinity() {
  std::array<cpu_set_t, 8> mask{};  // One set holds only 1024 CPUs.
  if (sched_getaffinity(0, sizeof mask, mask.data()) != 0) return 1;
  std::set<std::string> cores;
  for (std::size_t cpu = 0; cpu < mask.size() * CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET_S(cpu, sizeof mask, mask.data())) continue;
    std::string siblings = std::to_string(cpu);
    std::ifstream(
        fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu)) >>
        siblings;
    cores.insert(siblings);
  }
  return static_cast<int>(cores.size());
}

// A cgroup with no limit has "max" in cgroup version 2, and -1 in version 1.
std::optional<double> quota_of(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (std::ifstream version2(group / "cpu.max"); version2) {
    version2 >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

}  // namespace

std::optional<double> cgroup_cpu_quota(const fs::path& root) {
  std::optional<double> tightest;
  for (const fs::path& group : own_cgroups(root, "cpu")) {
    if (const auto quota = quota_of(group)) tightest = std::min(*quota, tightest.value_or(*quota));
  }
  return tightest;
}

int usable_cores() {
  const int cores = physical_cores_in_affinity();
  const int quota = static_cast<int>(cgroup_cpu_quota("/").value_or(cores));
  return std::max(1, std::min(cores, quota));
}

int threads_per_rank(int cores, int ranks) { return std::max(1, cores / ranks); }

}  // namespace ddplaunch
