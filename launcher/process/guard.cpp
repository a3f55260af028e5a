#include "launcher/process/guard.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <utility>

#include "common/error.h"
#include "common/log.h"
#include "common/units.h"
#include "launcher/process/descendants.h"

namespace ddplaunch {
namespace {

bool is_ignored(int signal) {
  struct sigaction action{};
  return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

[[noreturn]] void become_daemon(const std::function<int(FrontLink)>& daemon, FrontLink link) {
  // With its own session and name, the daemon survives a kill of the front by group or by name.
  setsid();
  prctl(PR_SET_NAME, "ddp-supervisor");
  become_subreaper();
  const int code = report_errors([&] { return daemon(std::move(link)); });
  end_descendants({});
  _exit(code);  // A thread may be stuck in a write.
}

// Returns the daemon's wait status.
int pass_signals_on(pid_t daemon, const sigset_t& awaited, const FileDescriptor& signal_socket) {
  bool was_interrupted = false;
  while (true) {
    int signal = sigwaitinfo(&awaited, nullptr);
    if (signal == SIGCHLD) {
      int status = 0;
      for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (ended == daemon) return status;
      }
    } else if (signal > 0 && signal != SIGPIPE && signal != SIGXFSZ) {
      if (signal == SIGINT && std::exchange(was_interrupted, true)) signal = SIGKILL;
      const auto byte = static_cast<char>(signal);
      send(signal_socket.get(), &byte, 1, MSG_NOSIGNAL | MSG_DONTWAIT);
    }
  }
}

}  // namespace

int run_guarded(const std::set<int>& signals, const std::function<int(FrontLink)>& daemon) {
  FrontLink link{.signal_socket = {}, .signals = signals, .ranks_mask = {}};
  std::erase_if(link.signals, is_ignored);
  sigset_t awaited{};
  sigemptyset(&awaited);
  for (const int signal : link.signals) sigaddset(&awaited, signal);
  // With SIGPIPE and SIGXFSZ blocked, a failing write returns an error instead of killing us.
  for (const int signal : {SIGCHLD, SIGPIPE, SIGXFSZ}) sigaddset(&awaited, signal);
  sigprocmask(SIG_BLOCK, &awaited, &link.ranks_mask);

  // After `tensorboard & exec ddplaunch`, we have children that do not belong to the job.
  const std::set<pid_t> unrelated_children = own_children();
  become_subreaper();
  std::array<int, 2> ends{-1, -1};
  const bool is_linked = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0;
  FileDescriptor signal_socket(ends[0]);
  link.signal_socket = FileDescriptor(ends[1]);
  const pid_t pid = is_linked ? fork() : -1;
  if (pid < 0) {
    throw Error(kExitLauncherFailed,
                "cannot start the supervisor: {}. Raise the limits that ulimit -a shows.",
                errno_text());
  }
  if (pid == 0) {
    signal_socket = {};
    become_daemon(daemon, std::move(link));
  }
  link.signal_socket = {};

  const int status = pass_signals_on(pid, awaited, signal_socket);
  if (WIFEXITED(status)) return WEXITSTATUS(status);
  end_descendants({}, unrelated_children);
  log_error(fmt::format("the supervisor died of {}, so the job has been killed.",
                        signal_name(WTERMSIG(status))));
  return kExitLauncherFailed;
}

}  // namespace ddplaunch
