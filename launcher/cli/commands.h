#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/environment.h"
#include "launcher/cluster/command_line.h"

namespace ddplaunch {

// `words` leaves out our own name, and flags win over `environment`. Returns nothing after
// printing the help, the version or completions. Throws a usage Error.
std::optional<CommandLine> parse_command_line(std::vector<std::string> words,
                                              const Variables& environment);

// The commands. Each returns the exit code, or throws Error.

int run_program(const CommandLine& line, bool worker_has_cuda, const Variables& environment);
int run_check(const CommandLine& line, const CheckOptions& options, bool worker_has_cuda,
              const Variables& environment);
int run_new(const std::filesystem::path& folder);
int run_inspect(const Inspection& inspection);
int run_query(const JobQuery& query, const Variables& environment);

// The content of a file that CMake has compiled in, by its path in the source tree.
std::string_view embedded_file(std::string_view path);

}  // namespace ddplaunch
