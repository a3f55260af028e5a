#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/environment.h"

namespace ddplaunch {

// One task that srun has started.
struct SlurmTask {
  std::string step;  // As in slurm-1234.0.
  int task = 0;
  int tasks = 1;
  int local_task = 0;
  int local_tasks = 1;
  std::vector<std::string> hosts{};
};

// Whether this process was started from a terminal, and not directly by Slurm.
bool is_started_from_a_shell();

// Returns nothing outside srun (as in a batch script or a shell), and for a step with one task.
// Throws a usage Error if variables are malformed or contradict each other.
std::optional<SlurmTask> find_slurm_task(const Variables& variables,
                                         bool is_from_a_shell = is_started_from_a_shell());

// For a process that runs as a job of its own: what Slurm's variables say against that.
std::optional<std::string> doubt_about_slurm(const Variables& variables);

// Takes a list such as gpu[01-03,7],rack[1-2]n[1-2]-ib,login.
std::vector<std::string> expand_host_list(std::string_view list);

}  // namespace ddplaunch
