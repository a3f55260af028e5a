#include "launcher/report/job_text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/replace.hpp>
#include <cmath>
#include <ctime>
#include <ranges>
#include <vector>

#include "common/network.h"
#include "common/units.h"

namespace ddplaunch {
namespace {

constexpr int kNarrowestBar = 12;
constexpr int kWidestBar = 32;
constexpr double kLongestSeconds = 1e9;

std::string epoch_text(const proto::TrainingProgress& progress) {
  if (!progress.epoch) return "";
  return fmt::format("epoch {}{}", *progress.epoch + 1,
                     progress.epochs ? fmt::format("/{}", *progress.epochs) : "");
}

std::string percent_text(const proto::TrainingProgress& progress) {
  return progress.fraction ? fmt::format("{:.0f}%", std::floor(100 * *progress.fraction)) : "";
}

std::string rate_text(const proto::TrainingProgress& progress) {
  const auto rate =
      progress.samples_per_second ? progress.samples_per_second : progress.steps_per_second;
  if (!rate) return "";
  return fmt::format("{} {}/s",
                     *rate < 100 ? fmt::format("{:.3g}", *rate) : fmt::format("{:.0f}", *rate),
                     progress.samples_per_second ? "samples" : "steps");
}

std::string time_left_text(const proto::TrainingProgress& progress) {
  using std::chrono::minutes;
  if (!progress.seconds_left) return "";
  const std::chrono::duration<double> exact(
      std::clamp(*progress.seconds_left, 1.0, kLongestSeconds));
  const auto left = ceil<std::chrono::seconds>(exact);
  return fmt::format("{} left{}", format_duration(left < minutes(60) ? left : round<minutes>(left)),
                     progress.is_of_epoch ? " in the epoch" : "");
}

std::string bar_text(double fraction, int columns, bool has_colour) {
  const auto room = static_cast<std::size_t>(columns - 2);
  const auto done =
      static_cast<std::size_t>(std::clamp(fraction, 0.0, 1.0) * static_cast<double>(room));
  return fmt::format("[{}{}{}{}]", has_colour ? "\x1b[32m" : "", std::string(done, '='),
                     has_colour ? "\x1b[0m" : "", std::string(room - done, ' '));
}

// The display width. fmt counts a wide character as two columns, but shows that only by padding.
int columns_of(const std::string& text) {
  const std::size_t ample = 2 * text.size();
  return static_cast<int>(ample + text.size() - fmt::formatted_size("{:{}}", text, ample));
}

std::string joined(std::vector<std::string> parts) {
  std::erase(parts, "");
  return fmt::to_string(fmt::join(parts, "  "));
}

// Quotes a word for a shell. The result is only displayed, never executed.
std::string shell_quoted(const std::string& word) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("/._-=:,+@").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  return "'" + boost::replace_all_copy(word, "'", "'\\''") + "'";
}

std::string shown_command(std::vector<std::string> words) {
  std::ranges::transform(words, words.begin(), shell_quoted);
  return fmt::to_string(fmt::join(words, " "));
}

}  // namespace

std::string plain_progress(const proto::TrainingProgress& progress) {
  return joined({epoch_text(progress), percent_text(progress),
                 fmt::format("step {}", progress.step), rate_text(progress),
                 time_left_text(progress)});
}

std::string live_progress(const proto::TrainingProgress& progress, std::string_view metrics,
                          const Terminal& terminal) {
  // The last column stays empty, or some terminals go on to the next line.
  int room = terminal.columns - 1 + 2;
  const auto fit = [&](const std::string& part) {
    if (part.empty() || columns_of(part) + 2 > room) return std::string();
    room -= columns_of(part) + 2;
    return part;
  };
  std::vector<std::string> named;
  for (const auto line : metrics | std::views::split('\n')) {
    named.emplace_back(line.begin(), line.end());
  }
  named.resize(std::max<std::size_t>(named.size(), 1));
  const std::string step_text = fmt::format("step {}", progress.step);

  const std::string head = fit(progress.epoch ? epoch_text(progress) : step_text);
  const std::string percent = fit(percent_text(progress));
  const std::string left = fit(time_left_text(progress));
  named[0] = fit(named[0]);
  const std::string rate = fit(rate_text(progress));
  const bool has_bar = progress.fraction && !fit(std::string(kNarrowestBar, '=')).empty();
  for (std::string& metric : named | std::views::drop(1)) metric = fit(metric);
  const std::string step = progress.epoch ? fit(step_text) : "";
  // The bar's width changes in steps of 10, so it stays still as the numbers change in length.
  const std::string bar =
      has_bar ? bar_text(progress.fraction.value_or(0),
                         std::min(kWidestBar, kNarrowestBar + room / 10 * 10), terminal.has_colour)
              : "";
  return joined({head, bar, percent, step, rate, left, joined(named)});
}

std::string local_time(std::time_t time) {
  std::tm parts{};
  std::array<char, 32> text{};
  if (localtime_r(&time, &parts) == nullptr) return "-";  // The year does not fit in an int.
  return {text.data(), std::strftime(text.data(), text.size(), "%F %T", &parts)};
}

std::string describe_plan(const JobSpec& job) {
  std::string text;
  const ClusterOptions& cluster = job.line.cluster;
  if (cluster.spans_nodes()) {
    text = fmt::format(
        "This is node {} of {} to {}, which meet at {} as job '{}'. Ranks are numbered as if it "
        "were alone.\n",
        cluster.node_rank ? std::to_string(*cluster.node_rank) : "?", cluster.min_nodes,
        cluster.max_nodes,
        format_endpoint(cluster.endpoints.at(0).host, cluster.endpoints.at(0).ports.at(0)),
        cluster.job);
  }
  const proto::Start start{.nodes = cluster.min_nodes,
                           .world_size = job.plan.ranks,
                           .store_port = job.line.naming.master_port};
  int rank = 0;
  for (const RankPlacement& placement : job.plan.placements) {
    text += fmt::format("rank {}\n  command: {}\n  device: {}\n", rank,
                        shown_command(rank_command(job, rank, start)), placement.device);
    if (!placement.cpus.empty()) {
      text += fmt::format("  cpus: {}\n", fmt::join(placement.cpus, ","));
    }
    Variables variables = rank_variables(job, rank++, start, "");
    std::erase_if(variables, [](const auto& variable) { return variable.second.empty(); });
    for (const auto& [name, value] : variables) {
      text += fmt::format(
          "  {}={}\n", name,
          name == "MASTER_PORT" && value == "0" ? "(a free port)" : shell_quoted(value));
    }
  }
  return text;
}

std::string list_jobs(const std::vector<proto::JobStatus>& jobs) {
  constexpr const char* kRow = "{:<8}  {:<10}  {:<19}  {:>5}  {:>8}  {}\n";
  std::string text = fmt::format(kRow, "job", "state", "started", "ranks", "restarts", "command");
  for (const proto::JobStatus& job : jobs) {
    text += fmt::format(
        kRow, job.id, job.exit_code ? fmt::format("exit {}", *job.exit_code) : job.state,
        local_time(job.started), job.ranks.size(), job.attempt, shown_command(job.command));
  }
  return text;
}

std::string describe_job(const proto::JobStatus& job) {
  constexpr const char* kRow = "{:>4}  {:>8}  {:<8}  {:<8}  {:>8}  {}\n";
  std::string text = list_jobs({job}) + '\n';
  text += fmt::format(kRow, "rank", "pid", "device", "state", "step", "last collective");
  for (const proto::RankStatus& rank : job.ranks) {
    text +=
        fmt::format(kRow, rank.rank, rank.pid, rank.device, rank.state,
                    rank.step ? std::to_string(*rank.step) : "-", rank.collective.value_or("-"));
    if (rank.host) text.insert(text.size() - 1, "  on " + *rank.host);
  }
  if (job.log_dir) text += fmt::format("\nlogs: {}\n", *job.log_dir);
  if (job.summary) text += fmt::format("\n{}\n", *job.summary);
  return text;
}

}  // namespace ddplaunch
