#include "launcher/report/job_text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/replace.hpp>
#include <ctime>

#include "common/network.h"

namespace ddplaunch {
namespace {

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

std::string local_time(std::time_t time) {
  std::tm parts{};
  std::array<char, 32> text{};
  return {text.data(),
          std::strftime(text.data(), text.size(), "%F %T", localtime_r(&time, &parts))};
}

std::string describe_plan(const JobSpec& job) {
  std::string text;
  const ClusterOptions& cluster = job.line.cluster;
  if (cluster.spans_nodes()) {
    text = fmt::format(
        "This is node {} of {} to {}, which meet at {} as job '{}'. Ranks are numbered as if it "
        "were alone.\n",
        cluster.node_rank ? std::to_string(*cluster.node_rank) : "?", cluster.min_nodes,
        cluster.max_nodes, format_endpoint(cluster.address, cluster.ports.at(0)), cluster.job);
  }
  const proto::Start start{.nodes = cluster.min_nodes,
                           .world_size = job.plan.ranks,
                           .store_port = job.line.naming.master_port};
  int rank = 0;
  for (const RankPlacement& placement : job.plan.placements) {
    text += fmt::format("rank {}\n  command: {}\n  device: {}\n", rank,
                        shown_command(rank_command(job, rank, start)), placement.device);
    if (!placement.cpus.empty())
      text += fmt::format("  cpus: {}\n", fmt::join(placement.cpus, ","));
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
