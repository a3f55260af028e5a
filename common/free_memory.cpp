#include "common/free_memory.h"

#include <algorithm>
#include <limits>
#include <map>

#include "common/cgroups.h"

namespace ddplaunch {
namespace {

// Each line has a name, a number and perhaps a unit.
std::map<std::string, double> read_counters(const std::filesystem::path& path) {
  std::map<std::string, double> counters;
  std::ifstream file(path);
  for (std::string name; file >> name >> counters[name];) {
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return counters;
}

// 0 if the file is missing or says "max".
double read_counter(const std::filesystem::path& path) {
  double value = 0;
  std::ifstream(path) >> value;
  return value;
}

}  // namespace

std::int64_t spare_memory(double reserve, const std::filesystem::path& root) {
  auto host = read_counters(root / "proc/meminfo");
  double spare = 1024 * (host["MemAvailable:"] - reserve * host["MemTotal:"]);
  for (const std::filesystem::path& group : own_cgroups(root, "memory")) {
    // A cgroup has the files of either version 2 or version 1.
    const double limit =
        read_counter(group / "memory.max") + read_counter(group / "memory.limit_in_bytes");
    if (limit == 0 || limit > 1024 * host["MemTotal:"]) continue;
    const double used =
        read_counter(group / "memory.current") + read_counter(group / "memory.usage_in_bytes");
    auto stat = read_counters(group / "memory.stat");
    const double cached = std::max(stat["active_file"] + stat["inactive_file"],
                                   stat["total_active_file"] + stat["total_inactive_file"]);
    spare = std::min(spare, (1 - reserve) * limit - used + cached);
  }
  return static_cast<std::int64_t>(spare);
}

}  // namespace ddplaunch
