#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "common/environment.h"
#include "launcher/cluster/command_line.h"

namespace ddplaunch {

// Given this and a command, the launcher waits for a debugger and then becomes that command.
inline constexpr const char* kAwaitDebuggerArgument = "--exec-under-debugger";

// What each rank executes.
struct Program {
  std::filesystem::path executable;
  std::vector<std::string> arguments;
  bool is_trainer = false;
};

// A trainer (.so) runs in ddplaunch-worker, a .py file in Python, and anything else by itself,
// which may be a trainer too. Throws Error if there is no such file, or if it cannot run.
Program resolve_program(const CommandLine& line, const Variables& environment);

// The worker, running the checks that are built into it.
Program check_program();

}  // namespace ddplaunch
