#include "worker/metrics/report.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace ddplaunch {
namespace {

constexpr std::chrono::duration<double> kReportInterval = std::chrono::seconds(2);
// A few fast steps do not predict the speed, so the interval grows by at most this factor.
constexpr double kMaxGrowth = 10;

// Control characters would break the line in two, or be obeyed by a terminal.
std::string printable(const std::string& name) {
  const std::string quoted = fmt::format("{:?}", name);
  const auto harmless = std::ranges::count(name, '"') + std::ranges::count(name, '\\');
  return std::ssize(quoted) == std::ssize(name) + harmless + 2 ? name : quoted;
}

}  // namespace

Means merge_means(const std::vector<WeightedMeans>& of_ranks) {
  Means sums;
  Means weights;
  for (const WeightedMeans& means : of_ranks) {
    for (const auto& [name, weighted] : means) {
      const auto [mean, weight] = weighted;
      sums[name] += mean * weight;
      weights[name] += weight;
    }
  }
  for (auto& [name, sum] : sums) sum /= weights[name];
  return sums;
}

std::vector<std::string> describe_means(const Means& means) {
  std::vector<std::string> texts;
  for (const auto& [name, mean] : means) {
    texts.push_back(fmt::format("{} {:.5g}", printable(name), mean));
  }
  return texts;
}

std::string format_report(std::int64_t step, const Means& means) {
  return fmt::format("step {}  {}", step, fmt::join(describe_means(means), "  "));
}

std::int64_t next_report_step(std::int64_t step, std::int64_t steps_taken,
                              std::chrono::duration<double> time_taken) {
  const double wanted =
      static_cast<double>(steps_taken) * std::min(kMaxGrowth, kReportInterval / time_taken);
  std::int64_t stride = 1;
  for (std::int64_t decade = 1; static_cast<double>(decade) <= wanted; decade *= 10) {
    for (const std::int64_t round : {decade, 2 * decade, 5 * decade}) {
      if (static_cast<double>(round) <= wanted) stride = round;
    }
  }
  return (step / stride + 1) * stride;
}

}  // namespace ddplaunch
