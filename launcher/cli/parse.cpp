#include "launcher/cli/parse.h"

#include <map>

#include "common/error.h"
#include "common/units.h"
#include "launcher/cli/cluster_flags.h"
#include "launcher/cli/launch_flags.h"
#include "launcher/cli/torchrun_flags.h"

namespace ddplaunch {
namespace {

using Words = std::vector<std::string>;

struct QueryKind {
  JobQuery::Verb verb;
  const char* description;
};

const std::map<std::string, QueryKind>& query_kinds() {
  static const std::map<std::string, QueryKind> kinds{
      {"status", {JobQuery::kStatus, "Lists your jobs, or describes one."}},
      {"logs", {JobQuery::kLogs, "Prints a job's output."}},
      {"stacks", {JobQuery::kStacks, "Prints where each rank of a job is."}},
      {"checkpoint",
       {JobQuery::kCheckpoint, "Has a trainer save, and waits until the checkpoint is on disk."}},
      {"stop", {JobQuery::kStop, "Stops a job as SIGTERM does, and waits until it has ended."}},
      {"wait", {JobQuery::kWait, "Waits for a job, and exits with its code."}}};
  return kinds;
}

void refuse_extra_words(const Words& rest, std::size_t allowed, const std::string& subcommand) {
  for (std::size_t index = 0; index < rest.size(); ++index) {
    if (index < allowed && !rest[index].starts_with('-')) continue;
    throw Error(kExitUsage, "ddplaunch {0} has no use for '{1}'. See ddplaunch {0} --help.",
                subcommand, rest[index]);
  }
}

std::optional<CommandLine> parse_query(const std::string& name, Words words) {
  const QueryKind& kind = query_kinds().at(name);
  CommandLine line;
  JobQuery& query = line.query.emplace(kind.verb);
  FlagSet flags(
      fmt::format("ddplaunch {} [flags] [JOB]", name), kind.description,
      "JOB is an id from --detach or ddplaunch status. Leave it out if there is only one.");
  if (kind.verb == JobQuery::kStatus) {
    flags.add_switch({"--json", nullptr, "Print a line of JSON for each job"}, query.json);
  }
  if (kind.verb == JobQuery::kLogs) {
    flags.add_switch({"--follow,-f", nullptr, "Go on until the job ends"}, query.follow);
  }
  const auto rest = flags.parse(std::move(words), {});
  if (!rest) return std::nullopt;
  refuse_extra_words(*rest, 1, name);
  if (!rest->empty()) query.job = normalized(rest->front());
  return line;
}

std::optional<CommandLine> parse_inspect(Words words) {
  CommandLine line;
  Inspection& inspection = line.inspection.emplace();
  FlagSet flags("ddplaunch inspect [flags] DIR",
                "Lists the checkpoints in DIR, and reads each to see that it is whole.", "");
  flags.add_switch({"--json", nullptr, "Print a line of JSON for each"}, inspection.json);
  const auto rest = flags.parse(std::move(words), {});
  if (!rest) return std::nullopt;
  refuse_extra_words(*rest, 1, "inspect");
  if (rest->empty()) {
    throw Error(kExitUsage, "name the checkpoints' directory, as in: ddplaunch inspect runs/net");
  }
  inspection.directory = rest->front();
  return line;
}

std::optional<CommandLine> parse_check(Words words, const Variables& environment) {
  CommandLine line;
  line.settings = read_settings(environment);
  CheckOptions& check = line.check.emplace();
  FlagSet flags("ddplaunch check [flags]",
                "Checks that this machine, or several, can train, and measures the all-reduce.",
                "");
  flags.add_switch({"--json", nullptr, "Print the report as JSON"}, check.json);
  flags.add({"--junit", "FILE", "Also write it as JUnit XML"}, as_typed, check.junit_file);
  flags.add({"--time-limit", "DURATION", "When to give up on ranks that hang. Default: 2m"},
            parse_duration, check.time_limit);
  add_placement_flags(flags, line, "Ranks to start. Default: one a GPU, or 2 on CPUs");
  ClusterFlags cluster(flags, line);
  const auto rest = flags.parse(std::move(words), environment);
  if (!rest) return std::nullopt;
  refuse_extra_words(*rest, 0, "check");
  cluster.settle(environment);
  line.cluster.join_timeout = std::min(line.cluster.join_timeout, check.time_limit);
  line.supervision.shutdown_timeout = std::chrono::seconds(1);  // It has nothing to save.
  return line;
}

void take_program(Words rest, CommandLine& line) {
  if (!rest.empty() && rest.front() == "--") {
    rest.erase(rest.begin());
  } else if (!rest.empty() && rest.front().starts_with('-')) {
    throw Error(kExitUsage,
                "{} is not a flag of ddplaunch. A program's own flags go after its name; see "
                "ddplaunch --help.",
                rest.front());
  } else if (!rest.empty() && rest.front() == "check" && !line.python_module) {
    throw Error(kExitUsage,
                "a subcommand comes before its flags, as in: ddplaunch check --nproc 2. To run a "
                "program named check, write -- before it.");
  }
  if (rest.empty()) {
    throw Error(kExitUsage, "no program was given. Name one, as in: ddplaunch --nproc 2 train.so");
  }
  line.program = rest.front();
  line.arguments.assign(rest.begin() + 1, rest.end());
}

std::optional<CommandLine> parse_launch(Words words, const Variables& environment) {
  CommandLine line;
  line.settings = read_settings(environment);
  FlagSet flags(
      "ddplaunch [flags] PROGRAM [its arguments]\n       ddplaunch "
      "check|inspect|status|logs|stacks|checkpoint|stop|wait [--help]",
      "Runs a LibTorch trainer on several GPUs or CPU cores, one process each.",
      "PROGRAM is a trainer (.so), a Python script or any executable, as in: ddplaunch --nproc 2 "
      "train.so --epochs 3. torchrun's other flags are accepted too.");
  flags.stop_at_program();
  add_placement_flags(flags, line,
                      "Ranks to start. auto is one a GPU, or one a core on CPUs. Default: one a "
                      "GPU for a trainer, and otherwise 1");
  add_launch_flags(flags, line);
  ClusterFlags cluster(flags, line);
  add_torchrun_flags(flags, line);
  auto rest = flags.parse(std::move(words), environment);
  if (!rest) return std::nullopt;
  if (line.python_module && line.no_python) {
    throw Error(kExitUsage, "--module needs Python, but --no-python is given. Leave one out.");
  }
  cluster.settle(environment);
  take_program(std::move(*rest), line);
  if (line.supervision.debug_rank) {
    line.supervision.hang_timeout = {};
    line.settings.collective_timeout = std::chrono::days(20);  // c10d's store can count to 24.
  }
  return line;
}

}  // namespace

std::optional<CommandLine> parse_command_line(Words words, const Variables& environment) {
  if (words.empty() || words.front().find_first_of("-./") != std::string::npos) {
    return parse_launch(std::move(words), environment);
  }
  const std::string subcommand = words.front();
  words.erase(words.begin());
  if (subcommand == "check") return parse_check(std::move(words), environment);
  if (subcommand == "inspect") return parse_inspect(std::move(words));
  if (query_kinds().contains(subcommand)) return parse_query(subcommand, std::move(words));
  throw Error(kExitUsage,
              "'{0}' is not a subcommand: those are check, inspect, status, logs, stacks, "
              "checkpoint, stop and wait. To run a program of that name, write ./{0}, or put a "
              "flag such as --nproc 1 before it.",
              subcommand);
}

}  // namespace ddplaunch
