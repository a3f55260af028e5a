#include "launcher/process/descendants.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <charconv>
#include <csignal>
#include <filesystem>

namespace ddplaunch {
namespace {

constexpr std::chrono::seconds kDescendantKillTimeout(5);

// Asks the kernel directly, because /proc may be stale or belong to another namespace.
bool has_child(idtype_t type, pid_t pid) {
  siginfo_t state{};
  return waitid(type, static_cast<id_t>(pid), &state, WEXITED | WNOHANG | WNOWAIT) == 0;
}

void await_a_child() {
  constexpr timespec kAtMost{.tv_sec = 0, .tv_nsec = 20'000'000};
  sigset_t child_ended{};
  sigemptyset(&child_ended);
  sigaddset(&child_ended, SIGCHLD);
  sigtimedwait(&child_ended, nullptr, &kAtMost);
}

}  // namespace

void become_subreaper() { prctl(PR_SET_CHILD_SUBREAPER, 1); }

std::set<pid_t> own_children() {
  std::set<pid_t> children;
  if (!has_child(P_ALL, 0)) return children;
  std::error_code no_proc;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", no_proc)) {
    const std::string name = entry.path().filename();
    pid_t pid = 0;
    std::from_chars(name.data(), name.data() + name.size(), pid);
    if (pid > 1 && has_child(P_PID, pid)) children.insert(pid);
  }
  return children;
}

void end_descendants(std::chrono::milliseconds grace, const std::set<pid_t>& spared) {
  using Clock = std::chrono::steady_clock;
  const auto kill_time = Clock::now() + grace;
  while (Clock::now() < kill_time + kDescendantKillTimeout) {
    std::set<pid_t> children = own_children();
    std::erase_if(children, [&](pid_t child) { return spared.contains(child); });
    if (children.empty()) return;
    bool any_lives = false;
    for (const pid_t child : children) {
      if (waitpid(child, nullptr, WNOHANG) != 0) continue;
      any_lives = true;
      // A session holds only descendants of its leader, so it is safe to kill the leader's group
      // now, without waiting for the leader to die.
      if (Clock::now() >= kill_time) kill(getsid(child) == child ? -child : child, SIGKILL);
    }
    if (any_lives) await_a_child();
  }
}

}  // namespace ddplaunch
