#include "launcher/report/check_report.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <boost/json/value.hpp>
#include <boost/property_tree/detail/xml_parser_utils.hpp>

#include "common/units.h"
#include "proto/json.h"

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

namespace json = boost::json;

constexpr int kReportVersion = 1;

const char* name_of(CheckReport::Status status) {
  static constexpr std::array kNames{"passed", "failed", "skipped"};
  return kNames.at(static_cast<std::size_t>(status));
}

double bytes_per_second(const proto::AllReduceTime& time) {
  return static_cast<double>(time.bytes) / time.seconds;
}

std::string versions_line(const CheckReport& report) {
  std::string line = "ddplaunch " DDPLAUNCH_VERSION;
  if (report.ranks.empty()) return line + '\n';
  const proto::DeviceInfo& first = report.ranks[0].device_info;
  line += ", LibTorch " + first.libtorch;
  if (!first.cuda_runtime.empty()) {
    line += fmt::format(", CUDA {} on a driver for {}", first.cuda_runtime, first.cuda_driver);
  }
  if (!first.nccl.empty()) line += ", NCCL " + first.nccl;
  return line + fmt::format("\n{} rank{} over {}\n", report.world_size,
                            report.world_size == 1 ? "" : "s", first.backend);
}

std::string rank_line(const CheckReport::Rank& rank) {
  const proto::DeviceInfo& device_info = rank.device_info;
  std::string line =
      fmt::format("  rank {}  {}  {}", rank.rank, device_info.host, device_info.device);
  if (!device_info.model.empty()) {
    line += fmt::format("  {}  {}", device_info.model, device_info.uuid);
  }
  if (rank.peak) {
    line += fmt::format("  peak {} on the host", format_bytes(rank.peak->host_bytes));
    if (rank.peak->device_bytes > 0) {
      line += fmt::format(", {} on the device", format_bytes(rank.peak->device_bytes));
    }
  }
  return line + '\n';
}

json::value or_null(const std::string& text) {
  return text.empty() ? json::value() : json::value(text);
}

json::object rank_object(const CheckReport::Rank& rank) {
  const proto::DeviceInfo& device_info = rank.device_info;
  return {{"rank", rank.rank},
          {"host", device_info.host},
          {"device", device_info.device},
          {"model", or_null(device_info.model)},
          {"uuid", or_null(device_info.uuid)},
          {"backend", device_info.backend},
          {"libtorch", device_info.libtorch},
          {"cuda_runtime", or_null(device_info.cuda_runtime)},
          {"cuda_driver", or_null(device_info.cuda_driver)},
          {"nccl", or_null(device_info.nccl)},
          {"peak_device_bytes", rank.peak ? json::value(rank.peak->device_bytes) : json::value()},
          {"peak_host_bytes", rank.peak ? json::value(rank.peak->host_bytes) : json::value()}};
}

// XML has no way to write most control characters, and a message need not be UTF-8.
std::string xml_text(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char c) { return c > 126 || (c < ' ' && c != '\n'); }, '?');
  return boost::property_tree::xml_parser::encode_char_entities(text);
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

std::string as_text(const CheckReport& report) {
  std::string text = versions_line(report);
  for (const auto& rank : report.ranks) text += rank_line(rank);
  text += '\n';
  for (const auto& [name, status, seconds] : report.checks) {
    text += status == CheckReport::Status::kPassed
                ? fmt::format("{:<8} {:<11} {:.2f} s\n", name_of(status), name, seconds)
                : fmt::format("{:<8} {}\n", name_of(status), name);
  }
  if (!report.all_reduce.empty()) text += '\n';
  for (const auto& time : report.all_reduce) {
    text += fmt::format("all-reduce of {:>8}: {:.1f} us, {:.3g} GB/s\n", format_bytes(time.bytes),
                        time.seconds * 1e6, bytes_per_second(time) / 1e9);
  }
  return text;
}

std::string as_json(const CheckReport& report) {
  json::array ranks;
  for (const auto& rank : report.ranks) ranks.push_back(rank_object(rank));
  json::array checks;
  for (const auto& [name, status, seconds] : report.checks) {
    checks.push_back(
        json::object{{"name", name}, {"status", name_of(status)}, {"seconds", seconds}});
  }
  json::array times;
  for (const auto& time : report.all_reduce) {
    times.push_back(json::object{{"bytes", time.bytes},
                                 {"seconds", time.seconds},
                                 {"bytes_per_second", bytes_per_second(time)}});
  }
  json::value failure;
  if (report.failure) {
    const auto& [check, rank, message] = *report.failure;
    failure = {{"check", check},
               {"rank", rank ? json::value(*rank) : json::value()},
               {"message", message}};
  }
  return proto::valid_json(json::object{{"version", kReportVersion},
                                        {"ddplaunch", DDPLAUNCH_VERSION},
                                        {"passed", !report.failure},
                                        {"failure", failure},
                                        {"world_size", report.world_size},
                                        {"ranks", ranks},
                                        {"checks", checks},
                                        {"all_reduce", times}}) +
         '\n';
}

std::string as_junit(const CheckReport& report) {
  const auto count = [&](Status status) {
    return std::ranges::count(report.checks, status, &CheckReport::Check::status);
  };
  std::string xml = fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n"
      "<testsuite name=\"ddplaunch check\" tests=\"{}\" failures=\"{}\" errors=\"0\" "
      "skipped=\"{}\">\n",
      report.checks.size(), count(Status::kFailed), count(Status::kSkipped));
  for (const auto& [name, status, seconds] : report.checks) {
    xml += fmt::format(R"(  <testcase classname="ddplaunch.check" name="{}" time="{:.3f}">)", name,
                       seconds);
    if (status == Status::kSkipped) xml += "<skipped/>";
    if (status == Status::kFailed && report.failure) {
      xml +=
          fmt::format(R"(<failure message="{0}">{0}</failure>)", xml_text(report.failure->message));
    }
    xml += "</testcase>\n";
  }
  return xml + fmt::format("  <system-out>{}</system-out>\n</testsuite>\n</testsuites>\n",
                           xml_text(as_text(report)));
}

}  // namespace ddplaunch
