#include "launcher/process/standby.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <array>
#include <system_error>

#include "proto/standby.h"

namespace ddplaunch {

void Standbys::start(const proto::Start& attempt) try {
  if (!job_.program.runs_in_worker || !job_.line.supervision.standby || !job_.line.may_restart()) {
    return;
  }
  const FileDescriptor nowhere(open("/dev/null", O_WRONLY | O_CLOEXEC));
  for (int local_rank = 0; local_rank < job_.plan.ranks; ++local_rank) {
    if (waiting_.contains(local_rank)) continue;
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) return;
    FileDescriptor ours(ends[0]);
    const FileDescriptor theirs(ends[1]);
    Spawn what{.command = rank_command(job_, local_rank, attempt),
               .variables = job_.environment,
               .stdout_fd = nowhere.get(),
               .stderr_fd = nowhere.get(),
               .inherited_fds = {theirs.get()},
               .cpus = job_.plan.placements.at(static_cast<std::size_t>(local_rank)).cpus};
    what.variables.erase(kSecretVariable);
    what.variables[kStandbyFdVariable] = std::to_string(theirs.get());
    // Libraries read these when they are loaded. They are the same in every attempt.
    for (const auto& [name, value] : rank_variables(job_, local_rank, attempt, "")) {
      if (name == kThreadsVariable || name == kVisibleGpusVariable) what.variables[name] = value;
    }
    waiting_[local_rank] = {spawn(what, inherited_), std::move(ours)};
  }
} catch (const std::system_error&) {
  return;  // The next attempt then spawns its ranks, and reports what is wrong.
}

std::optional<pid_t> Standbys::take(int local_rank, const Spawn& what) {
  const auto standby = waiting_.extract(local_rank);
  if (!standby) return std::nullopt;
  proto::StandbyOrder order{.stdout_fd = what.stdout_fd, .stderr_fd = what.stderr_fd};
  for (const auto& [name, value] : what.variables) {
    const auto usual = job_.environment.find(name);
    if (usual == job_.environment.end() || usual->second != value) order.variables[name] = value;
  }
  for (const char* name : kFdVariables) {
    const auto fd = order.variables.extract(name);
    order.fds[name] = fd ? std::stoi(fd.mapped()) : -1;
  }
  const pid_t pid = standby.mapped().pid;
  // It is our child and has not been reaped, so no other process can have its id.
  const bool is_sent = proto::send_order(standby.mapped().socket, order);
  kill(pid, is_sent ? SIGCONT : SIGKILL);
  return is_sent ? std::optional(pid) : std::nullopt;
}

std::set<pid_t> Standbys::pids() const {
  std::set<pid_t> all;
  for (const auto& [local_rank, standby] : waiting_) all.insert(standby.pid);
  return all;
}

void Standbys::forget(pid_t pid) {
  std::erase_if(waiting_, [&](const auto& entry) { return entry.second.pid == pid; });
}

void Standbys::dismiss() {
  for (const pid_t pid : pids()) kill(pid, SIGKILL);
  waiting_.clear();
}

}  // namespace ddplaunch
