#include "worker/runtime/closing.h"

#include <fmt/ranges.h>

#include "common/log.h"
#include "common/units.h"

namespace ddplaunch {
namespace {

constexpr const char* kClosingRow = "{:>6}  {:<13}  {:>18}  {:>16}";

}  // namespace

std::string closing_words(detail::Services& services) {
  const Group& group = services.group;
  std::vector<std::string> devices;
  for (const c10::Device device : group.devices()) devices.push_back(device.str());
  const proto::PeakMemory peak = peak_memory(group.devices());
  return fmt::format(kClosingRow, group.rank(), fmt::to_string(fmt::join(devices, ",")),
                     group.device().is_cpu() ? "-" : format_bytes(peak.device_bytes),
                     format_bytes(peak.host_bytes)) +
         '\n' + services.metrics.take_means();
}

void print_closing(std::int64_t steps, bool is_finished,
                   const std::vector<std::string>& words_of_ranks) {
  if (words_of_ranks.empty()) return;
  std::string table =
      fmt::format("{} after {} step{}.\n", is_finished ? "finished" : "stopped", steps,
                  steps == 1 ? "" : "s") +
      fmt::format(kClosingRow, "rank", "device", "peak device memory", "peak host memory");
  std::vector<std::string> means;
  for (const std::string& words : words_of_ranks) {
    const auto row_end = words.find('\n');
    table += '\n' + words.substr(0, row_end);
    means.push_back(words.substr(row_end + 1));
  }
  Metrics::print(steps, means);
  log_info(table);
}

}  // namespace ddplaunch
