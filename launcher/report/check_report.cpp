#include "launcher/report/check_report.h"

#include <algorithm>

namespace ddplaunch {
namespace {

using Status = CheckReport::Status;

// Checks run in order, so those before the one that failed have passed.
void mark_checks(CheckReport& report, std::size_t failed) {
  for (std::size_t index = 0; index < report.checks.size(); ++index) {
    if (index <= failed) {
      report.checks[index].status = index < failed ? Status::kPassed : Status::kFailed;
    }
  }
}

CheckReport blank_report() {
  CheckReport report;
  for (const auto name : proto::kChecks) report.checks.push_back({.name = std::string(name)});
  return report;
}

// Returns how many checks the rank has passed.
std::size_t add_rank(CheckReport& report, int rank, const std::vector<proto::Message>& messages) {
  const auto peaks = proto::all_of_type<proto::PeakMemory>(messages);
  for (const auto& device_info : proto::all_of_type<proto::DeviceInfo>(messages)) {
    report.ranks.push_back(
        {rank, device_info, peaks.empty() ? std::nullopt : std::optional(peaks[0])});
  }
  for (const auto& time : proto::all_of_type<proto::AllReduceTime>(messages)) {
    const auto known =
        std::ranges::find(report.all_reduce, time.bytes, &proto::AllReduceTime::bytes);
    auto& slowest =
        known == report.all_reduce.end() ? report.all_reduce.emplace_back(time) : *known;
    slowest.seconds = std::max(slowest.seconds, time.seconds);
  }
  std::size_t passed = 0;
  for (const auto& check : proto::all_of_type<proto::CheckPassed>(messages)) {
    if (passed == report.checks.size() || check.name != report.checks[passed].name) break;
    double& slowest = report.checks[passed++].seconds;
    slowest = std::max(slowest, check.seconds);
  }
  return passed;
}

}  // namespace

CheckReport build_check_report(const proto::Ending& ending) {
  if (ending.said.empty()) return check_report_without_ranks(ending.headline.value_or(""));
  CheckReport report = blank_report();
  std::vector<std::size_t> passed;
  passed.reserve(ending.said.size());
  for (const std::string& lines : ending.said) {
    passed.push_back(add_rank(report, report.world_size++, proto::decode_lines(lines)));
  }

  std::optional<int> culprit = ending.culprit;
  std::optional<std::string> message = ending.headline;
  const auto furthest_behind = std::ranges::min_element(passed);
  if (!message && *furthest_behind < report.checks.size()) {
    culprit = furthest_behind - passed.begin();
    message = "rank " + std::to_string(*culprit) + " exited with code 0 before it had finished.";
  }
  if (!message) {
    mark_checks(report, report.checks.size());
    return report;
  }
  // A rank can also crash while it exits, after its last report.
  const std::size_t failed =
      std::min(culprit ? passed.at(static_cast<std::size_t>(*culprit)) : *furthest_behind,
               report.checks.size() - 1);
  mark_checks(report, failed);
  report.failure = {report.checks[failed].name, culprit, *message};
  return report;
}

CheckReport check_report_without_ranks(const std::string& reason) {
  CheckReport report = blank_report();
  mark_checks(report, 0);
  report.failure = {report.checks[0].name, std::nullopt, reason};
  return report;
}

}  // namespace ddplaunch
