#include "worker/runtime/closing.h"

#include <fmt/ranges.h>

#include "common/log.h"
#include "common/units.h"
#include "worker/comm/objects.h"
#include "worker/device/device.h"

namespace ddplaunch {
namespace {

// A row of the table, and the means since the last line of metrics.
using RankSummary = std::pair<std::string, WeightedMeans>;

// A row fits in 80 columns.
constexpr const char* kClosingRow = "{:>6}  {:<7} {:>11} {:>10} {:>7} {:>7} {:>8} {:>8} {:>7}";

std::string format_seconds(double seconds) {
  if (seconds < 600) return fmt::format("{:.{}f}s", seconds, seconds < 10 ? 2 : 1);
  return format_duration(round<std::chrono::minutes>(std::chrono::duration<double>(seconds)));
}

}  // namespace

std::string rank_summary(const ProcessGroup& group, PhaseTimer& timer, Metrics& metrics) {
  std::vector<std::string> devices;
  for (const c10::Device device : group.devices()) devices.push_back(device.str());
  const proto::PeakMemory peak = peak_memory(group.devices());
  const auto [set_up, data, compute, waiting, saving] = timer.read();
  const std::string row =
      fmt::format(kClosingRow, group.rank(), fmt::to_string(fmt::join(devices, ",")),
                  group.device().is_cpu() ? "-" : format_bytes(peak.device_bytes),
                  format_bytes(peak.host_bytes), format_seconds(set_up), format_seconds(data),
                  format_seconds(compute), format_seconds(waiting), format_seconds(saving));
  return encode_object(RankSummary(row, metrics.take_means()));
}

void print_closing(Metrics& metrics, std::int64_t steps, bool is_finished,
                   const std::vector<std::string>& summaries) {
  if (summaries.empty()) return;
  std::string table = fmt::format("{} after {} step{}.\n", is_finished ? "finished" : "stopped",
                                  steps, steps == 1 ? "" : "s") +
                      fmt::format(kClosingRow, "rank", "device", "device peak", "host peak",
                                  "set-up", "data", "compute", "waiting", "saving");
  std::vector<WeightedMeans> means;
  for (const std::string& summary : summaries) {
    const auto [row, own_means] = decode_object<RankSummary>(summary);
    table += '\n' + row;
    means.push_back(own_means);
  }
  metrics.finish(steps, means);
  log_info(table);
}

}  // namespace ddplaunch
