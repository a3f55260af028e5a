#include "launcher/cli/commands.h"

#include <fcntl.h>

#include <array>
#include <boost/algorithm/string/replace.hpp>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "common/cores.h"
#include "common/error.h"
#include "common/log.h"
#include "launcher/daemon/daemon.h"
#include "launcher/report/check_report.h"
#include "launcher/report/job_text.h"

namespace ddplaunch {
namespace {

// Starting NVML can take many seconds on a node with many idle GPUs.
constexpr std::chrono::minutes kDriverTimeout(5);

JobSpec plan_job(const CommandLine& line, Program program, bool worker_has_cuda,
                 const Variables& environment, std::chrono::milliseconds driver_timeout) {
  Node node{.cores = usable_cores(), .gpus = {}, .worker_has_cuda = worker_has_cuda};
  if (device_implied_by(line.settings) != DeviceKind::kCpu) {
    node.gpus = installed_gpus(driver_timeout);
  }
  NodePlan plan = plan_node(line, program.is_trainer, node, environment);
  for (const std::string& warning : line.cluster.warnings) log_warning(warning);
  if (plan.note) log_info(*plan.note);
  return {.id = "",
          .line = line,
          .program = std::move(program),
          .plan = std::move(plan),
          .environment = environment};
}

std::set<int> signals_to_pass_on(const CommandLine& line) {
  std::set<int> signals = line.supervision.stop_signals;
  signals.insert({SIGUSR1, SIGUSR2});
  return signals;
}

// Returns false in the parent, and true in a child that has a new session and no terminal.
bool fork_into_background(const JobDirectory& directory) {
  const FileDescriptor nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
  const FileDescriptor log(
      open(directory.output_file().c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  const pid_t pid = log && nothing ? fork() : -1;
  if (pid < 0) throw Error(kExitLauncherFailed, "cannot detach: {}.", errno_text());
  if (pid > 0) return false;
  setsid();
  dup2(nothing.get(), STDIN_FILENO);
  dup2(log.get(), STDOUT_FILENO);
  dup2(log.get(), STDERR_FILENO);
  return true;
}

// For a job whose daemon has failed or been killed.
void record_unfinished(const JobDirectory& directory, int code) {
  auto status = directory.saved_status();
  if (!status || status->exit_code) return;
  status->state = "ended";
  status->exit_code = code;
  status->summary = "ddplaunch: the launcher failed. See ddplaunch logs " + directory.id();
  directory.save_status(*status);
}

// Of the front process and the daemon, the one that ends last cleans up.
int supervise(const JobSpec& job, const LogLayout& layout, const JobDirectory* directory,
              FileDescriptor listener) {
  const auto clean_up = [&](int code) {
    if (directory == nullptr) return code;
    record_unfinished(*directory, code);
    directory->close(job.line.detach);
    return code;
  };
  const auto daemon = [&](FrontLink front) {
    return clean_up(report_errors([&] {
      return run_daemon({job, layout, directory, std::move(listener)}, std::move(front))
          .exit_code.value_or(kExitLauncherFailed);
    }));
  };
  return clean_up(report_errors([&] { return run_guarded(signals_to_pass_on(job.line), daemon); }));
}

void write_junit(const std::filesystem::path& path, const CheckReport& report) {
  std::error_code shown_below;
  std::filesystem::create_directories(path.parent_path(), shown_below);
  if (std::ofstream(path) << as_junit(report) << std::flush) return;
  throw Error(kExitUsage, "cannot write {}: {}. Give --junit another file.", path.string(),
              errno_text());
}

int finish_check(const CheckReport& report, const CheckOptions& options, int code) {
  if (options.json) {
    std::cout << as_json(report) << std::flush;
  } else if (report.world_size > 0) {
    std::cout << as_text(report) << std::flush;
  }
  if (options.junit_file) write_junit(*options.junit_file, report);
  if (!report.failure) return kExitSuccess;
  log_error(fmt::format("check '{}' {}: {}", report.failure->check,
                        code == kExitHang ? "ran into the --time-limit" : "failed",
                        report.failure->message));
  return code == kExitSuccess ? kExitFailure : code;
}

constexpr std::array kStarterFiles{"CMakeLists.txt", "train.cpp", "README.md", ".gitignore"};

// Makes the project find this installation of ddplaunch, which may not be on the PATH.
std::string with_our_prefix(std::string_view cmake_lists) {
  const std::string prefix =
      std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  return boost::replace_first_copy(
      std::string(cmake_lists), "find_package(ddplaunch REQUIRED)",
      fmt::format("find_package(ddplaunch REQUIRED HINTS [=[{}]=])", prefix));
}

}  // namespace

int run_program(const CommandLine& line, bool worker_has_cuda, const Variables& environment) {
  JobSpec job = plan_job(line, resolve_program(line, environment), worker_has_cuda, environment,
                         kDriverTimeout);
  if (line.settings.max_steps && !job.program.is_trainer) {
    throw Error(kExitUsage,
                "--max-steps counts a trainer's steps, but {} is no trainer. Use --time-limit.",
                line.program);
  }
  if (line.settings.profile && !job.program.is_trainer) {
    throw Error(kExitUsage,
                "--profile follows a trainer's steps, but {} is no trainer. Leave it out.",
                line.program);
  }
  if (line.dry_run) {
    std::cout << describe_plan(job);
    return kExitSuccess;
  }

  std::optional<JobDirectory> directory;
  FileDescriptor listener;
  try {
    listener = directory.emplace(JobDirectory::create(environment)).listen();
  } catch (const Error& error) {
    if (line.detach) throw;
    log_warning(fmt::format("{} Until then, ddplaunch status cannot see this job.", error.what()));
  }
  job.id = directory ? directory->id() : "none";
  try {
    const LogLayout layout(line.logs, job.run_id(), line.naming.role,
                           directory ? directory->path() : "");
    if (const auto& kept = layout.kept_directory();
        kept && line.logs.directory.value_or("").empty()) {
      log_info(fmt::format("logs are in {}", kept->string()));
    }
    if (line.detach && directory) {
      if (!directory->save_status(first_status(job, layout))) {
        throw Error(kExitLauncherFailed,
                    "cannot write the job's state in {}: {}. Make room there, or set "
                    "DDPLAUNCH_STATE_DIR to another folder. Nothing was started.",
                    directory->path().string(), errno_text());
      }
      if (!fork_into_background(*directory)) {
        std::cout << job.id << '\n';
        return kExitSuccess;
      }
    }
    return supervise(job, layout, directory ? &*directory : nullptr, std::move(listener));
  } catch (const Error&) {
    if (directory) directory->close(/*detached=*/false);
    throw;
  }
}

int run_check(const CommandLine& line, const CheckOptions& options, bool worker_has_cuda,
              const Variables& environment) {
  const auto deadline = std::chrono::steady_clock::now() + options.time_limit;
  // If this process is killed, CI must not find the success of an earlier run.
  if (options.junit_file) {
    write_junit(*options.junit_file, check_report_without_ranks("the check did not end."));
  }
  const auto or_failed_report = [&](const std::function<int()>& work) {
    try {
      return work();
    } catch (const Error& error) {
      return finish_check(check_report_without_ranks(error.what()), options, error.exit_code());
    }
  };
  return or_failed_report([&] {
    const JobSpec job =
        plan_job(line, check_program(), worker_has_cuda, environment, options.time_limit);
    const LogLayout no_files({}, "", "", "");
    return run_guarded(signals_to_pass_on(line), [&](FrontLink front) {
      return or_failed_report([&] {
        const proto::Ending ending =
            run_daemon({.job = job, .layout = no_files, .deadline = deadline}, std::move(front));
        return finish_check(build_check_report(ending), options,
                            ending.exit_code.value_or(kExitLauncherFailed));
      });
    });
  });
}

int run_new(const std::filesystem::path& folder) {
  std::error_code error;
  for (const char* name : kStarterFiles) {
    if (!exists(symlink_status(folder / name, error))) continue;
    throw Error(kExitUsage, "{} exists already, so nothing was written. Name another folder.",
                (folder / name).string());
  }
  create_directories(folder, error);
  for (const char* name : kStarterFiles) {
    const std::string text =
        with_our_prefix(embedded_file(fmt::format("examples/starter/{}", name)));
    if (!error && std::ofstream(folder / name) << text << std::flush) continue;
    throw Error(kExitUsage, "cannot write {}: {}. Name another folder.", (folder / name).string(),
                error ? error.message() : errno_text());
  }
  std::cout << fmt::format(
      "Wrote a trainer in {}. There, run:\n\n  cmake -B build\n  cmake --build build\n"
      "  ddplaunch --nproc 2 --device cpu build/train.so\n",
      folder.string());
  return kExitSuccess;
}

}  // namespace ddplaunch
