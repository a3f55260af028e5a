#pragma once

#include <filesystem>

#include "common/environment.h"
#include "launcher/cluster/command_line.h"

// The commands. Each returns the exit code, or throws Error.
namespace ddplaunch {

int run_program(const CommandLine& line, bool worker_has_cuda, const Variables& environment);
int run_check(const CommandLine& line, const CheckOptions& options, bool worker_has_cuda,
              const Variables& environment);
int run_new(const std::filesystem::path& folder);
int run_inspect(const Inspection& inspection);
int run_query(const JobQuery& query, const Variables& environment);

}  // namespace ddplaunch
