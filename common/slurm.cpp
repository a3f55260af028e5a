#include "common/slurm.h"

#include <fcntl.h>

#include <fstream>
#include <numeric>

#include "common/error.h"
#include "common/file_descriptor.h"
#include "common/units.h"

namespace ddplaunch {
namespace {

constexpr int kMaxHosts = 100'000;
constexpr int kMaxTasks = 10'000'000;
constexpr const char* kHostsVariable = "SLURM_STEP_NODELIST";
constexpr const char* kTasksByNodeVariable = "SLURM_STEP_TASKS_PER_NODE";

Error bad_host_list(std::string_view list) {
  return Error(kExitUsage, "{} is '{:.100}', which is no list of up to {} hosts.", kHostsVariable,
               list, kMaxHosts);
}

// Appends each number in `ranges` to each of `starts`. Numbers keep their leading zeros.
std::vector<std::string> append_ranges(const std::vector<std::string>& starts,
                                       std::string_view ranges, std::string_view list) {
  const auto number = [](const std::string& digits) {
    return parse_integer(digits, fmt::format("a number in {}", kHostsVariable), 0, 999'999'999);
  };
  std::vector<std::string> hosts;
  for (const std::string& start : starts) {
    for (const std::string& range : split_list(ranges)) {
      const std::string first = range.substr(0, range.find('-'));
      const int last = number(range.substr(range.find('-') + 1));
      if (last < number(first) || std::ssize(hosts) + last - number(first) >= kMaxHosts) {
        throw bad_host_list(list);
      }
      for (int next = number(first); next <= last; ++next) {
        hosts.push_back(fmt::format("{}{:0{}}", start, next, first.size()));
      }
    }
  }
  if (hosts.empty()) throw bad_host_list(list);
  return hosts;
}

// Takes a list such as 4(x2),1.
std::vector<int> expand_task_counts(const std::string& list) {
  std::vector<int> counts;
  for (const std::string& entry : split_list(list)) {
    const auto times = entry.find("(x");
    const int count = parse_integer(entry.substr(0, times), kTasksByNodeVariable, 0, kMaxTasks);
    const std::string nodes =
        times == std::string::npos ? "1" : entry.substr(times + 2, entry.find(')') - times - 2);
    const int room = kMaxHosts - static_cast<int>(counts.size());
    counts.insert(counts.end(), parse_integer(nodes, kTasksByNodeVariable, 1, room), count);
  }
  return counts;
}

}  // namespace

std::vector<std::string> expand_host_list(std::string_view list) {
  std::vector<std::string> hosts;
  std::vector<std::string> unfinished{""};
  for (std::size_t place = 0; place <= list.size(); ++place) {
    const char next = place < list.size() ? list[place] : ',';
    if (next == '[') {
      const auto end = list.find(']', place);
      if (end == std::string_view::npos) throw bad_host_list(list);
      unfinished = append_ranges(unfinished, list.substr(place + 1, end - place - 1), list);
      place = end;
    } else if (next == ',') {
      if (!unfinished[0].empty()) hosts.insert(hosts.end(), unfinished.begin(), unfinished.end());
      unfinished = {""};
    } else if (std::isspace(static_cast<unsigned char>(next)) == 0) {
      for (std::string& host : unfinished) host += next;
    }
    if (next == ']' || std::ssize(hosts) > kMaxHosts) throw bad_host_list(list);
  }
  if (hosts.empty()) throw bad_host_list(list);
  return hosts;
}

bool is_started_from_a_shell() {
  std::string parent;
  std::ifstream(fmt::format("/proc/{}/comm", getppid())) >> parent;
  return parent != "slurmstepd" && FileDescriptor(open("/dev/tty", O_RDONLY | O_CLOEXEC));
}

std::optional<std::string> doubt_about_slurm(const Variables& variables) {
  const auto tasks = find_variable(variables, "SLURM_STEP_NUM_TASKS");
  if (tasks.value_or("1") != "1") {
    return fmt::format(
        "srun --pty has started {} tasks (SLURM_PTY_PORT), but only this one has the terminal. So "
        "it runs as a job of its own. For one job of all tasks, put srun before the command.",
        tasks.value_or(""));
  }
  for (const auto& [name, of_one_task] :
       {std::pair("SLURM_PROCID", "0"), std::pair("SLURM_STEP_NUM_NODES", "1"),
        std::pair(kTasksByNodeVariable, "1")}) {
    const std::string value = find_variable(variables, name).value_or(of_one_task);
    if (value == of_one_task) continue;
    return fmt::format(
        "{} is {}, but SLURM_STEP_NUM_TASKS is {}, so this task runs as a job of its own. Pass all "
        "of Slurm's variables on unchanged, also into a container.",
        name, value, tasks.value_or("not set"));
  }
  return std::nullopt;
}

std::optional<SlurmTask> find_slurm_task(const Variables& variables, bool is_from_a_shell) {
  if (find_variable(variables, "SLURM_STEP_NUM_TASKS").value_or("1") == "1") return std::nullopt;
  // With --pty, only the first task has the terminal, so the others never see what is typed there.
  // An srun that is typed there passes the variable on, but its tasks have no terminal.
  if (is_from_a_shell && find_variable(variables, "SLURM_PTY_PORT") &&
      find_variable(variables, "SLURM_PROCID").value_or("0") == "0") {
    return std::nullopt;
  }
  const auto text = [&](const char* name) {
    if (const auto value = find_variable(variables, name)) return *value;
    throw Error(kExitUsage,
                "SLURM_STEP_NUM_TASKS says that this is one of srun's tasks, but {} is not set. "
                "Pass all of Slurm's variables on, also into a container.",
                name);
  };
  const auto number = [&](const char* name, int min, int max) {
    return parse_integer(text(name), name, min, max);
  };
  SlurmTask found{.step = fmt::format("slurm-{}.{}", text("SLURM_JOB_ID"), text("SLURM_STEP_ID")),
                  .tasks = number("SLURM_STEP_NUM_TASKS", 1, kMaxTasks),
                  .hosts = expand_host_list(text(kHostsVariable))};
  const std::vector<int> counts = expand_task_counts(text(kTasksByNodeVariable));
  if (counts.size() != found.hosts.size() ||
      std::accumulate(counts.begin(), counts.end(), std::int64_t{0}) != found.tasks) {
    throw Error(kExitUsage,
                "{} is '{}', but SLURM_STEP_NUM_TASKS is {} and {} has {} hosts. Leave Slurm's "
                "variables as it has set them.",
                kTasksByNodeVariable, text(kTasksByNodeVariable), found.tasks, kHostsVariable,
                found.hosts.size());
  }
  found.task = number("SLURM_PROCID", 0, found.tasks - 1);
  found.local_tasks = counts.at(number("SLURM_NODEID", 0, static_cast<int>(counts.size()) - 1));
  found.local_task = number("SLURM_LOCALID", 0, found.local_tasks - 1);
  return found;
}

}  // namespace ddplaunch
