#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "common/environment.h"
#include "launcher/cluster/command_line.h"

namespace ddplaunch {

// With this argument and a command, the launcher waits for a debugger and then execs the command.
inline constexpr const char* kAwaitDebuggerArgument = "--exec-under-debugger";

// What each rank executes.
struct Program {
  std::filesystem::path executable;
  std::vector<std::string> arguments;
  bool is_trainer = false;
  bool runs_in_worker = false;  // Otherwise a trainer is linked into the executable.
  // For Python, the program that serves its store. Empty if rank 0 must serve the store.
  std::filesystem::path store_server{};
};

// A trainer (.so) runs in ddplaunch-worker, and a .py file in Python. Any other file runs directly,
// and may be a trainer too. Throws Error if the file is missing or cannot run.
Program resolve_program(const CommandLine& line, const Variables& environment);

// The worker, running the checks that are built into it.
Program check_program();

}  // namespace ddplaunch
