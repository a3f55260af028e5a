#include "launcher/report/summary.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <boost/algorithm/string/trim.hpp>
#include <csignal>
#include <map>
#include <numeric>
#include <sstream>

#include "common/error.h"
#include "common/units.h"

namespace ddplaunch {
namespace {

constexpr std::size_t kTailLines = 12;
constexpr std::size_t kStackLines = 30;

// As in "ranks 0, 2-7".
std::string list_ranks(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  std::vector<std::string> runs;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(ranks[first])
                                 : fmt::format("{}-{}", ranks[first], ranks[last]));
  }
  return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", fmt::join(runs, ", "));
}

// The last `max_lines` of `text` under a heading, or nothing if it has none.
std::string section(std::string_view heading, const std::string& text, std::size_t max_lines) {
  std::vector<std::string> lines;
  std::istringstream rest(text);
  for (std::string line; std::getline(rest, line);) {
    boost::trim_right(line);
    line.erase(0, line.rfind('\r') + 1);  // Keeps only the last state of a progress bar.
    // LibTorch prints its own frames after an error, and would push the error out of sight.
    if (!line.empty() && !line.starts_with("frame #")) lines.push_back(std::move(line));
  }
  if (lines.empty()) return {};
  lines.erase(lines.begin(),
              lines.end() - static_cast<std::ptrdiff_t>(std::min(max_lines, lines.size())));
  return fmt::format("\n  {}:\n    {}", heading, fmt::join(lines, "\n    "));
}

std::string how_it_ended(const RankExited& exit) {
  std::string text = exit.signal != 0 ? "died of " + signal_name(exit.signal)
                                      : fmt::format("exited with code {}", exit.code);
  if (exit.step.value_or(0) > 0) text += fmt::format(" after step {}", exit.step.value_or(0));
  if (exit.report) return fmt::format("{}: {}", text, boost::trim_right_copy(exit.report->message));
  if (exit.signal != SIGKILL) return text + ".";
  return text +
         ", which ddplaunch did not send. That may be the out-of-memory killer: see dmesg, and the "
         "job's memory limit.";
}

std::string how_it_deadlocks(const std::vector<RankState>& circle) {
  std::string text = "is in a deadlock:";
  for (std::size_t index = 0; index < circle.size(); ++index) {
    text += fmt::format(" rank {} waits for rank {} in {}{}", circle[index].rank,
                        circle[(index + 1) % circle.size()].rank, circle[index].progress.last_call,
                        index + 1 < circle.size() ? ";" : ".");
  }
  return text + " All ranks must use their groups in one order.";
}

std::string how_it_hangs(const Hang& hang) {
  if (hang.is_deadlock) return how_it_deadlocks(hang.stuck_ranks);
  const auto& [rank, progress, stopped] = hang.stuck_ranks.at(0);
  std::string text = stopped ? "is stopped" : "is stuck";
  if (!stopped && hang.others_are_ahead && progress.unreached_call > 0) {
    text +=
        fmt::format(" in work that it has queued on its GPU, at step {} or before", progress.step);
  } else if (progress.calls > 0) {
    text += fmt::format(" {} {}", progress.waiting ? "in" : "after", progress.last_call);
    text += fmt::format(", at step {}", progress.step);
  } else if (!stopped) {
    text += " before joining the job";
  }
  std::vector<int> also_stuck;
  for (const RankState& other : hang.stuck_ranks) {
    if (other.rank != rank) also_stuck.push_back(other.rank);
  }
  if (!also_stuck.empty()) text += ", like " + list_ranks(also_stuck);
  if (hang.others_are_ahead) text += ", and the others wait for it";
  if (const auto& waiting = hang.waits_in_subgroup) {
    text += fmt::format(", as rank {} does in {}", waiting->rank, waiting->progress.last_call);
  }
  return text + (hang.output_is_blocked ? ". Nothing is reading its output." : ".");
}

const RankExited* exit_of(const Outcome& outcome, int rank) {
  const auto found = std::ranges::find(outcome.exits, rank, &RankExited::rank);
  return found == outcome.exits.end() ? nullptr : &*found;
}

// For the case where `culprit` is at fault, but it is `reporter` that has failed.
std::string how_it_was_noticed(const Outcome& outcome, int culprit, const RankExited& reporter) {
  const RankExited* own = exit_of(outcome, culprit);
  const char* fault = reporter.lost_a_peer ? "did not answer" : "is at odds with the others";
  if (own != nullptr && !own->failed() && !own->after_our_signal) {
    fault = "exited with code 0 while the others still needed it";
  }
  return fmt::format("{}. Rank {} {}", fault, reporter.rank, how_it_ended(reporter));
}

std::string describe_other_ranks(const Outcome& outcome, int culprit) {
  std::vector<int> followed;
  std::vector<int> failed_too;
  std::vector<int> stopped;
  for (const RankExited& exit : outcome.exits) {
    if (exit.rank == culprit || (!exit.failed() && !exit.after_our_signal)) continue;
    const bool names_culprit = exit.report && exit.report->culprit == culprit;
    if (exit.lost_a_peer || names_culprit) {
      followed.push_back(exit.rank);
    } else {
      (exit.report || !exit.after_our_signal ? failed_too : stopped).push_back(exit.rank);
    }
  }
  std::vector<std::string> parts;
  if (!followed.empty()) parts.push_back(list_ranks(followed) + " failed because of it");
  if (!failed_too.empty()) parts.push_back(list_ranks(failed_too) + " failed as well");
  if (!stopped.empty()) {
    parts.push_back("ddplaunch stopped " + list_ranks(stopped) + " because of it");
  }
  return parts.empty() ? "" : fmt::format("\n  {}.", fmt::join(parts, "; "));
}

std::string evidence(const RankExited& exit) {
  // For a user's mistake, the error message is enough.
  if (exit.report && (exit.report->permanent || exit.code == kExitUsage)) return {};
  const std::string& stack = exit.report ? exit.report->stack : exit.crash_stack;
  // Python prints the stack that it also puts in its error file.
  const bool is_in_tail = !exit.step && exit.stderr_tail.find("Traceback") != std::string::npos;
  return section("stack", is_in_tail ? "" : stack, kStackLines) +
         section(fmt::format("rank {}'s last lines on stderr", exit.rank), exit.stderr_tail,
                 kTailLines);
}

// On one node, the ranks detect different collective calls themselves. Across nodes, the mismatch
// ends as a hang or a broken connection.
std::string calls_that_differ(const Outcome& outcome) {
  std::map<std::pair<proto::GroupId, std::uint64_t>, const RankExited*> first_at_call;
  for (const RankExited& exit : outcome.exits) {
    if (exit.progress.last_call.empty()) continue;
    const std::pair call(exit.progress.group, exit.progress.calls);
    const RankExited& first = *first_at_call.emplace(call, &exit).first->second;
    if (first.progress.last_call == exit.progress.last_call) continue;
    const auto [low, high] = std::minmax(
        first, exit, [](const auto& one, const auto& other) { return one.rank < other.rank; });
    return fmt::format(
        "\n  The ranks are out of step: rank {} is in {} and rank {} is in {}. Every rank must "
        "make the same collective calls.",
        low.rank, low.progress.last_call, high.rank, high.progress.last_call);
  }
  return {};
}

// For ranks that were meant to save before they stopped.
std::string why_nothing_was_saved(const Outcome& outcome) {
  for (const RankExited& exit : outcome.exits) {
    if (!exit.saves_on_stop || !exit.report || exit.lost_a_peer) continue;
    return fmt::format(" It could not save: rank {} {}", exit.rank, how_it_ended(exit));
  }
  const auto was_cut_off = [](const RankExited& exit) {
    return exit.saves_on_stop && exit.signal == SIGKILL;
  };
  if (outcome.stop_signal == SIGKILL || std::ranges::none_of(outcome.exits, was_cut_off)) return {};
  return " It was killed before it had saved. --shutdown-timeout must allow for a save, and for "
         "the longest time between two calls of ctx.step().";
}

std::string how_it_stopped(const Outcome& outcome) {
  const std::string stopped =
      "stopped by " + (outcome.stop_signal ? signal_name(*outcome.stop_signal) : "a rank");
  if (outcome.is_saved()) return stopped + ", with its state saved. Run it again to go on.";
  return stopped + "." + why_nothing_was_saved(outcome);
}

}  // namespace

std::optional<std::string> headline(const Outcome& outcome, const std::string& host) {
  if (outcome.finished_before_stop()) return std::nullopt;
  if (outcome.stop_signal || outcome.is_saved()) return how_it_stopped(outcome);
  const auto culprit = outcome.root_cause();
  if (!culprit) return std::nullopt;
  if (const auto& lost = outcome.lost) {
    std::vector<int> ranks(static_cast<std::size_t>(lost->ranks));
    std::iota(ranks.begin(), ranks.end(), lost->first_rank);
    return fmt::format("node {} on {}, with {}, was lost: {}", lost->node, host, list_ranks(ranks),
                       lost->how);
  }
  std::string what;
  if (outcome.hang) {
    what = how_it_hangs(*outcome.hang);
  } else if (outcome.blamed) {
    what = outcome.blamed->rank == *culprit
               ? how_it_ended(*outcome.blamed)
               : how_it_was_noticed(outcome, *culprit, *outcome.blamed);
  }
  return fmt::format("rank {} on {} {}", *culprit, host, what);
}

std::optional<std::string> summarize(const Outcome& outcome, const std::string& host) {
  const auto first_line = headline(outcome, host);
  if (!first_line || outcome.stop_signal == SIGPIPE) return std::nullopt;
  const auto culprit = outcome.root_cause();
  if (!culprit) return "ddplaunch: " + *first_line;

  std::string text = "root cause: " + *first_line;
  if (outcome.hang) {
    text += fmt::format(
        "\n  Nothing has moved for {}. If it is only busy, call ctx.heartbeat() there, or raise "
        "--hang-timeout.",
        format_duration(outcome.hang->timeout));
    text += section("stack", outcome.hang->stack, kStackLines);
  }
  if (outcome.hang || (outcome.blamed && outcome.blamed->lost_a_peer)) {
    text += calls_that_differ(outcome);
  }
  if (const RankExited* own = exit_of(outcome, *culprit)) text += evidence(*own);
  if (outcome.blamed && outcome.blamed->rank != *culprit) text += evidence(*outcome.blamed);
  return text + describe_other_ranks(outcome, *culprit);
}

proto::Ending ending_without_ranks(int code, const std::string& reason) {
  return {.exit_code = code, .headline = reason, .summary = "ddplaunch: " + reason};
}

}  // namespace ddplaunch
