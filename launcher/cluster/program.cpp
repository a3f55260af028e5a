#include "launcher/cluster/program.h"

#include <unistd.h>

#include <optional>
#include <sstream>

#include "common/error.h"
#include "launcher/cluster/torch_wheel.h"
#include "proto/messages.h"
#include "proto/trainer_note.h"

namespace ddplaunch {
namespace {

namespace fs = std::filesystem;

bool is_executable_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

void require_file(const fs::path& path) {
  if (access(path.c_str(), F_OK) != 0) {
    throw Error(kExitNotFound, "cannot find {}: {}. Check the path, and that it has been built.",
                fs::absolute(path).lexically_normal().string(), errno_text());
  }
  if (fs::is_directory(path)) {
    throw Error(kExitCannotRun, "{} is a folder. Name the trainer or program inside it.",
                path.string());
  }
}

std::optional<fs::path> search_path(const std::string& name, const Variables& environment) {
  std::istringstream folders(find_variable(environment, "PATH").value_or("/usr/bin:/bin"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (auto path = fs::path(folder) / name; is_executable_file(path)) return path;
  }
  return std::nullopt;
}

fs::path find_executable(const std::string& name, const Variables& environment) {
  if (name.find('/') == std::string::npos) {
    if (auto path = search_path(name, environment)) return *path;
    if (access(name.c_str(), F_OK) != 0) {
      throw Error(kExitNotFound, "cannot find '{}' in PATH or in {}. Give its path.", name,
                  fs::current_path().string());
    }
  }
  require_file(name);
  if (!is_executable_file(name)) {
    throw Error(kExitCannotRun,
                "{} is not executable. A trainer's name ends in .so and a Python script's in .py; "
                "any other program needs chmod +x.",
                name);
  }
  return name;
}

bool is_linked_trainer(const fs::path& executable) {
  try {
    return proto::find_trainer_note(executable).has_value();
  } catch (const Error&) {
    return false;  // Not an ELF file: a script, for example.
  }
}

fs::path worker_path() {
  return fs::read_symlink("/proc/self/exe").replace_filename("ddplaunch-worker");
}

void require_our_torch() {
  if (const auto problem = torch_wheel_problem()) throw Error(*problem);
}

fs::path find_worker() {
  require_our_torch();
  fs::path worker = worker_path();
  if (!is_executable_file(worker)) {
    throw Error(kExitLauncherFailed,
                "cannot run {}, which belongs beside ddplaunch. Install ddplaunch again.",
                worker.string());
  }
  return worker;
}

}  // namespace

Program resolve_program(const CommandLine& line, const Variables& environment) {
  const std::string& name = line.program;
  const auto python = [&] {
    return find_executable(find_variable(environment, "PYTHON_EXEC").value_or("python3"),
                           environment);
  };
  Program program;
  if (line.python_module) {
    program = {.executable = python(), .arguments = {"-u", "-m", name}};
  } else if (name.ends_with(".so")) {
    require_file(name);
    program = {.executable = find_worker(),
               .arguments = {name},
               .is_trainer = true,
               .runs_in_worker = true};
  } else if (name.ends_with(".py") && !line.no_python) {
    require_file(name);
    program = {.executable = python(), .arguments = {"-u", name}};
  } else {
    program.executable = find_executable(name, environment);
    program.is_trainer = is_linked_trainer(program.executable);
    if (program.is_trainer) require_our_torch();
  }
  const bool is_python =
      !program.is_trainer && (!program.arguments.empty() || name.ends_with(".py") ||
                              program.executable.filename().string().starts_with("python"));
  if (is_python && is_executable_file(worker_path()) && !torch_wheel_problem() &&
      find_variable(environment, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE") != "1") {
    program.store_server = worker_path();
  }
  program.arguments.insert(program.arguments.end(), line.arguments.begin(), line.arguments.end());
  return program;
}

Program check_program() {
  return {.executable = find_worker(),
          .arguments = {std::string(proto::kCheckArgument)},
          .is_trainer = true};
}

}  // namespace ddplaunch
