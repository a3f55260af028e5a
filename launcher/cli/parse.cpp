
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <iostream>

#include "common/error.h"
#include "common/units.h"
#include "launcher/cli/cluster_flags.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/launch_flags.h"
#include "launcher/daemon/job_directory.h"

namespace ddplaunch {
namespace {

using Words = std::vector<std::string>;

// The completion scripts put this argument before the words that have been typed so far.
constexpr std::string_view kCompleteArgument = "--complete";

struct Subcommand {
  const char* name;
  const char* description;
  std::optional<CommandLine> (*parse)(const Subcommand&, TypedWords, const Variables&);
};

void refuse_extra_words(const Words& rest, std::size_t allowed, const std::string& subcommand) {
  for (std::size_t index = 0; index < rest.size(); ++index) {
    if (index < allowed && !rest[index].starts_with('-')) continue;
    throw Error(kExitUsage, "ddplaunch {0} has no use for '{1}'. See ddplaunch {0} --help.",
                subcommand, rest[index]);
  }
}

template <JobQuery::Verb kVerb>
std::optional<CommandLine> parse_query(const Subcommand& command, TypedWords typed,
                                       const Variables& environment) {
  CommandLine line;
  JobQuery& query = line.query.emplace(kVerb);
  FlagSet flags(
      fmt::format("ddplaunch {} [flags] [JOB]", command.name), command.description,
      "JOB is an id from --detach or ddplaunch status. Leave it out if there is only one.");
  flags.offer([&] {
    Words ids;
    for (const JobDirectory& job : JobDirectory::list(environment)) ids.push_back(job.id());
    return ids;
  });
  if (kVerb == JobQuery::kStatus) {
    flags.add_switch({"--json", nullptr, "Print a line of JSON for each job"}, query.json);
  }
  if (kVerb == JobQuery::kLogs) {
    flags.add_switch({"--follow,-f", nullptr, "Go on until the job ends"}, query.follow);
  }
  const auto rest = flags.parse(std::move(typed), {});
  if (!rest) return std::nullopt;
  refuse_extra_words(*rest, 1, command.name);
  if (!rest->empty()) query.job = normalized(rest->front());
  return line;
}

std::optional<CommandLine> parse_inspect(const Subcommand& command, TypedWords typed,
                                         const Variables& /*environment*/) {
  CommandLine line;
  Inspection& inspection = line.inspection.emplace();
  FlagSet flags("ddplaunch inspect [flags] DIR", command.description, "");
  flags.add_switch({"--json", nullptr, "Print a line of JSON for each"}, inspection.json);
  const auto rest = flags.parse(std::move(typed), {});
  if (!rest) return std::nullopt;
  refuse_extra_words(*rest, 1, "inspect");
  if (rest->empty()) {
    throw Error(kExitUsage, "name the checkpoints' directory, as in: ddplaunch inspect runs/net");
  }
  inspection.directory = rest->front();
  return line;
}

std::optional<CommandLine> parse_check(const Subcommand& command, TypedWords typed,
                                       const Variables& environment) {
  CommandLine line;
  line.settings = read_settings(environment);
  CheckOptions& check = line.check.emplace();
  FlagSet flags("ddplaunch check [flags]", command.description, "");
  flags.add_switch({"--json", nullptr, "Print the report as JSON"}, check.json);
  flags.add({"--junit", "FILE", "Also write it as JUnit XML"}, as_typed, check.junit_file);
  flags.add({"--time-limit", "DURATION", "When to give up on ranks that hang. Default: 2m"},
            parse_duration, check.time_limit);
  add_placement_flags(flags, line, "Ranks to start. Default: one a GPU, or 2 on CPUs");
  ClusterFlags cluster(flags, line);
  const auto rest = flags.parse(std::move(typed), environment);
  if (!rest) return std::nullopt;
  refuse_extra_words(*rest, 0, "check");
  cluster.finalize(environment);
  line.cluster.join_timeout = std::min(line.cluster.join_timeout, check.time_limit);
  line.supervision.shutdown_timeout = std::chrono::seconds(1);  // A check has nothing to save.
  return line;
}

std::optional<CommandLine> parse_new(const Subcommand& command, TypedWords typed,
                                     const Variables& /*environment*/) {
  FlagSet flags("ddplaunch new NAME", command.description, "NAME is the folder to write it in.");
  const auto rest = flags.parse(std::move(typed), {});
  if (!rest) return std::nullopt;
  refuse_extra_words(*rest, 1, "new");
  if (rest->empty() || rest->front().empty()) {
    throw Error(kExitUsage, "name the project's folder, as in: ddplaunch new my_trainer");
  }
  CommandLine line;
  line.new_project = rest->front();
  return line;
}

std::optional<CommandLine> print_completion(const Subcommand& command, TypedWords typed,
                                            const Variables& /*environment*/) {
  const std::vector<std::string_view> shells{"bash", "zsh", "fish"};
  FlagSet flags("ddplaunch completion bash|zsh|fish", command.description,
                "In ~/.bashrc:  source <(ddplaunch completion bash)\n"
                "In ~/.zshrc:   source <(ddplaunch completion zsh)\n"
                "In fish:       ddplaunch completion fish | source");
  flags.offer([&] { return Words(shells.begin(), shells.end()); });
  const auto rest = flags.parse(std::move(typed), {});
  if (!rest) return std::nullopt;
  refuse_extra_words(*rest, 1, "completion");
  const std::string shell = rest->empty() ? "" : std::filesystem::path(rest->front()).filename();
  std::cout << embedded_file(fmt::format("scripts/completion/ddplaunch.{}",
                                         shells[parse_choice(shell, "the shell", shells)]));
  return std::nullopt;
}

constexpr std::array<Subcommand, 10> kSubcommands{{
    {"new", "Writes a small trainer project, which builds and runs as it is.", parse_new},
    {"check", "Checks that this machine, or several, can train.", parse_check},
    {"inspect", "Lists the checkpoints in a folder, and sees that each is whole.", parse_inspect},
    {"status", "Lists your jobs, or describes one.", parse_query<JobQuery::kStatus>},
    {"logs", "Prints a job's output.", parse_query<JobQuery::kLogs>},
    {"stacks", "Prints where each rank of a job is.", parse_query<JobQuery::kStacks>},
    {"checkpoint", "Has a trainer save, and waits until that is on disk.",
     parse_query<JobQuery::kCheckpoint>},
    {"stop", "Stops a job as SIGTERM does, and waits until it has ended.",
     parse_query<JobQuery::kStop>},
    {"wait", "Waits for a job, and exits with its code.", parse_query<JobQuery::kWait>},
    {"completion", "Prints the script with which a shell completes our flags.", print_completion},
}};

Words subcommand_names() {
  Words names;
  for (const Subcommand& command : kSubcommands) names.emplace_back(command.name);
  return names;
}

std::string launch_footer() {
  std::string text = "Subcommands, each with its own --help:\n";
  for (const Subcommand& command : kSubcommands) {
    text += fmt::format("  {:<12}{}\n", command.name, command.description);
  }
  return text + R"(
Examples:
  ddplaunch train.so --epochs 3              One rank for each GPU
  ddplaunch --nproc 2 --device cpu train.so  Two ranks on CPUs
  ddplaunch --log-dir runs/a train.so        Keep metrics for TensorBoard
  ddplaunch --max-restarts 3 train.so        Start again after a failure
  ddplaunch --nproc 4 train.py               In place of torchrun
  srun ddplaunch train.so                    On all of a Slurm job's nodes

PROGRAM is a trainer, a Python script or any executable. torchrun's other flags
are accepted too.)";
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

std::optional<CommandLine> parse_launch(TypedWords typed, const Variables& environment) {
  CommandLine line;
  line.settings = read_settings(environment);
  FlagSet flags("ddplaunch [flags] PROGRAM [its arguments]\n       ddplaunch SUBCOMMAND [flags]",
                "Runs a LibTorch trainer on several GPUs or CPU cores, one process each.",
                launch_footer());
  if (typed.words.size() == 1) flags.offer(subcommand_names);
  flags.stop_at_program();
  add_placement_flags(flags, line,
                      "Ranks to start. auto is one a GPU, or one a core on CPUs. Default: one a "
                      "GPU for a trainer, and otherwise 1");
  add_launch_flags(flags, line);
  ClusterFlags cluster(flags, line);
  add_torchrun_flags(flags, line);
  auto rest = flags.parse(std::move(typed), environment);
  if (!rest) return std::nullopt;
  if (line.python_module && line.no_python) {
    throw Error(kExitUsage, "--module needs Python, but --no-python is given. Leave one out.");
  }
  cluster.finalize(environment);
  take_program(std::move(*rest), line);
  if (line.supervision.debug_rank) {
    line.supervision.hang_timeout = {};
    line.settings.collective_timeout = std::chrono::days(20);  // c10d's store allows at most 24.
  }
  return line;
}

}  // namespace

std::optional<CommandLine> parse_command_line(Words words, const Variables& environment) {
  TypedWords typed{.words = std::move(words)};
  if (typed.words.size() > 1 && typed.words.front() == kCompleteArgument) {
    typed.words.erase(typed.words.begin());
    typed.wants_completions = true;
  }
  if (typed.words.size() <= (typed.wants_completions ? 1 : 0) ||
      typed.words.front().find_first_of("-./") != std::string::npos) {
    return parse_launch(std::move(typed), environment);
  }
  const std::string name = typed.words.front();
  typed.words.erase(typed.words.begin());
  for (const Subcommand& command : kSubcommands) {
    if (name == command.name) return command.parse(command, std::move(typed), environment);
  }
  throw Error(kExitUsage,
              "'{0}' is not a subcommand: those are {1}. To run a program of that name, write "
              "./{0}, or put a flag such as --nproc 1 before it.",
              name, fmt::join(subcommand_names(), ", "));
}

}  // namespace ddplaunch
