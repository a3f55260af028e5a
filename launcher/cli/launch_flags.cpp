#include "launcher/cli/launch_flags.h"

#include <limits>

#include "common/error.h"
#include "common/units.h"

namespace ddplaunch {
namespace {

RankCount parse_nproc(std::string_view text, std::string_view source) {
  const std::string word = normalized(text);
  if (word == "auto") return {.mode = RankCount::kAuto};
  if (word == "cpu") return {.mode = RankCount::kCores};
  if (word == "gpu") return {.mode = RankCount::kGpus};
  return {.mode = RankCount::kExactly,
          .ranks = parse_integer(text, fmt::format("{} (a count, auto, cpu or gpu)", source), 1,
                                 kMaxRanksPerNode)};
}

int parse_count(std::string_view text, std::string_view source) {
  return parse_integer(text, source, 0, std::numeric_limits<int>::max());
}

// The default stop signals always stay. Otherwise they would kill the launcher but not the ranks.
std::set<int> parse_stop_signals(std::string_view text, std::string_view source) {
  std::set<int> signals = Supervision().stop_signals;
  for (const std::string& name : split_list(text)) {
    const int signal = parse_signal(name, source);
    if (std::set{SIGKILL, SIGSTOP, SIGCHLD, SIGPIPE}.contains(signal)) {
      throw Error(kExitUsage, "{} lists {}, which cannot be passed on. Leave it out.", source,
                  signal_name(signal));
    }
    signals.insert(signal);
  }
  return signals;
}

void ignore_value(std::string_view /*text*/, std::string_view /*source*/) {}

Error torchrun_only_error(std::string_view source, std::string_view fix) {
  return Error(kExitUsage, "{} works only inside torchrun's own Python process. {}", source, fix);
}

void add_supervision_flags(FlagSet& flags, CommandLine& line) {
  Supervision& supervision = line.supervision;
  flags.begin_group("Supervision");
  flags.add({"--max-restarts",
             "N",
             "Times to start all ranks again after a failure or a hang",
             {"PET_MAX_RESTARTS"}},
            parse_count, supervision.max_restarts);
  flags.add({"--snapshot-percent",
             "N",
             "Share of the time for snapshots in memory, from which a restart resumes. Default: 3",
             {kSnapshotPercentVariable}},
            parse_percent, line.settings.snapshot_percent);
  flags.add({"--standby",
             "on|off",
             "Keep spare workers ready for a restart. Default: on",
             {"DDPLAUNCH_STANDBY"}},
            parse_switch, supervision.standby);
  flags.add({"--time-limit",
             "DURATION",
             "When to stop the job as SIGTERM does, so that a trainer saves",
             {"DDPLAUNCH_TIME_LIMIT"}},
            parse_duration_or_zero, supervision.time_limit);
  flags.add({"--max-steps", "N", "The step at which a trainer saves and ends, with exit code 0"},
            parse_steps, line.settings.max_steps);
  flags.add({"--hang-timeout",
             "DURATION",
             "How long a job may make no progress, or off. Default: 20m",
             {"DDPLAUNCH_HANG_TIMEOUT"}},
            parse_duration_or_zero, supervision.hang_timeout);
  flags.add({"--collective-timeout", "DURATION",
             "How long a rank waits for the others before it fails. Default: 30m"},
            parse_duration, line.settings.collective_timeout);
  flags.add({"--shutdown-timeout",
             "DURATION",
             "How long ranks get to stop before SIGKILL. Default: 30s, or 10s after a failure",
             {"PET_SHUTDOWN_TIMEOUT", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"}},
            parse_duration_or_zero, supervision.shutdown_timeout);
  flags.add({"--signals-to-handle",
             "LIST",
             "Signals that stop the job, besides TERM, INT, HUP and QUIT",
             {"PET_SIGNALS_TO_HANDLE"}},
            parse_stop_signals, supervision.stop_signals);
  flags.add_switch({"--detach", nullptr, "Print a job id, and leave the job running"}, line.detach);
  flags.add_switch({"--dry-run", nullptr, "Print each rank's command, device and variables"},
                   line.dry_run);
  flags.add({"--debug-rank", "N", "Hold that rank until gdb attaches, with no timeouts"},
            parse_count, supervision.debug_rank);
}

void add_output_flags(FlagSet& flags, CommandLine& line) {
  LogOptions& logs = line.logs;
  flags.begin_group("Output");
  flags.add({"--log-every", "STEPS", "Steps between lines of metrics. Default: every few seconds"},
            parse_steps, line.settings.log_every_steps);
  flags.add(
      {"--progress",
       "auto|plain|off",
       "A trainer's progress. auto is a live line on a terminal, and else a plain one now and then",
       {"DDPLAUNCH_PROGRESS"}},
      parse_progress_mode, logs.progress);
  flags.add(
      {"--profile", "STEPS", "Write a timeline of so many steps, or of a range as in 100-104"},
      parse_profiled_steps, line.settings.profile);
  flags.add({"--log-dir",
             "DIR",
             "Where metrics, logs, error files and events are kept",
             {kLogDirVariable, "PET_LOG_DIR"}},
            [&](std::string_view text, std::string_view /*source*/) {
              logs.directory = line.settings.log_dir = text;
            });
  flags.add({"--redirects,-r",
             "0-3",
             "Streams that go to files: 1 is stdout, 2 stderr, 3 both; or by rank, as in 0:1,1:3",
             {"PET_REDIRECTS"}},
            parse_stream_choice, logs.redirects);
  flags.add({"--tee,-t",
             "0-3",
             "Streams that go to files and, with a prefix, to the console",
             {"PET_TEE"}},
            parse_stream_choice, logs.tee);
  flags.add({"--local-ranks-filter",
             "LIST",
             "The only ranks that the console shows",
             {"PET_LOCAL_RANKS_FILTER"}},
            parse_rank_list, logs.shown_ranks);
  flags.add({"--log-line-prefix-template",
             "TEXT",
             "--tee's prefix, with ${rank}, ${local_rank}, ${role_name} and ${hostname}",
             {"PET_LOG_LINE_PREFIX_TEMPLATE", "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"}},
            as_typed, logs.prefix_template);
  flags.add({"--duplicate-stdout-filters",
             "LIST",
             "Copy --tee's lines with any of these to filtered_stdout.log",
             {"PET_DUPLICATE_STDOUT_FILTERS"}},
            parse_filters, logs.filters[kStdout]);
  flags.add({"--duplicate-stderr-filters",
             "LIST",
             "The same for stderr",
             {"PET_DUPLICATE_STDERR_FILTERS"}},
            parse_filters, logs.filters[kStderr]);
}

}  // namespace

void add_placement_flags(FlagSet& flags, CommandLine& line, const char* nproc_help) {
  flags.begin_group("Placement");
  flags.add({"--nproc,--nproc-per-node", "N|auto", nproc_help, {"PET_NPROC_PER_NODE"}}, parse_nproc,
            line.nproc);
  flags.add(
      {"--device", "auto|cpu|cuda", "Where the ranks compute. auto takes GPUs if there are any"},
      parse_device, line.settings.device);
  flags.add({"--devices", "LIST",
             "The GPU of each rank, as in 2,3 or 4-7, numbered among the visible ones"},
            parse_devices, line.settings.devices);
  flags.add({"--backend", "auto|nccl|gloo|shm",
             "How the ranks exchange tensors. auto is NCCL on GPUs and shared memory on CPUs"},
            parse_backend, line.settings.backend);
  flags.add({"--numa-binding", "MODE",
             "Keep each rank near its GPU: node, socket, exclusive or core-complex"},
            parse_numa_binding, line.numa_binding);
}

void add_launch_flags(FlagSet& flags, CommandLine& line) {
  flags.add_switch({"--strict-placement", nullptr,
                    "Fail, and not just warn, if a rank uses a GPU that is not its own"},
                   line.settings.strict_placement);
  flags.add_switch(
      {"--deterministic", nullptr, "Have a trainer use only deterministic algorithms, in NCCL too"},
      line.settings.deterministic);
  flags.add({"--gpus-per-rank", "N", "Show each rank N GPUs of its own, to spread a model over"},
            parse_gpus_per_rank, line.settings.gpus_per_rank);
  flags.add_switch({"--virtual-local-rank",
                    nullptr,
                    "Show each rank only its own GPU",
                    {"PET_VIRTUAL_LOCAL_RANK"}},
                   line.virtual_local_rank);
  add_supervision_flags(flags, line);
  add_output_flags(flags, line);
}

void add_torchrun_flags(FlagSet& flags, CommandLine& line) {
  flags.begin_group("As in torchrun");
  flags.add_switch({"--module,-m", nullptr, "PROGRAM is a Python module", {"PET_MODULE"}},
                   line.python_module);
  flags.add_switch(
      {"--no-python", nullptr, "Run PROGRAM itself, even if it ends in .py", {"PET_NO_PYTHON"}},
      line.no_python);
  flags.add({"--role", "NAME", "ROLE_NAME, and the start of --tee's prefix", {"PET_ROLE"}},
            as_typed, line.naming.role);

  for (const char* name : {"--monitor-interval", "--start-method", "--event-log-handler"}) {
    flags.add({name, "VALUE"}, ignore_value);
  }
  flags.add({"--run-path", nullptr, nullptr, {"PET_RUN_PATH"}},
            [](std::string_view text, std::string_view source) {
              if (parse_switch(text, source)) throw torchrun_only_error(source, "Leave it out.");
            });
  flags.add({"--logs-specs", "NAME"}, [](std::string_view text, std::string_view source) {
    if (text != "default") {
      throw torchrun_only_error(source, "Use --log-dir, --tee and --redirects.");
    }
  });
  flags.add({"--print-completion", "SHELL"},
            [](std::string_view /*text*/, std::string_view source) {
              throw torchrun_only_error(source, "Use ddplaunch completion SHELL.");
            });
}

}  // namespace ddplaunch
