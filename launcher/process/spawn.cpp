#include "launcher/process/spawn.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/process/v2/environment.hpp>
#include <boost/process/v2/process.hpp>
#include <span>
#include <system_error>

#include "common/error.h"

namespace ddplaunch {
namespace {

namespace process = boost::process::v2;
using boost::system::error_code;

// Boost would close descriptors one by one. Each earlier rank adds two, so a start would take
// quadratic time. Boost also needs a free descriptor below the rank's limit to list them. Without
// close_range, this closes only the first descriptor of each range, which frees one for Boost.
void close_all_but(std::vector<int>& kept) {
  constexpr long kCloseRange = 436;  // Too new for the headers of some toolchains.
  std::ranges::sort(kept);
  unsigned first = 0;
  const auto close_up_to = [&](unsigned end) {
    if (first < end && syscall(kCloseRange, first, end - 1, 0) != 0) close(static_cast<int>(first));
    first = end + 1;
  };
  for (const int fd : kept) close_up_to(static_cast<unsigned>(fd));
  close_up_to(~0U);
}

// A Boost.Process initializer. on_exec_setup runs in the child, between fork and exec.
struct ChildSetup {
  const Spawn& what;
  const InheritedState& inherited;
  pid_t launcher_pid = getpid();

  error_code on_setup(process::posix::default_launcher& launcher,
                      const process::filesystem::path& /*executable*/,
                      const char* const* /*argv*/) const {
    for (const int fd : what.inherited_fds) launcher.fd_whitelist.push_back(fd);
    return {};
  }

  error_code on_exec_setup(process::posix::default_launcher& launcher,
                           const process::filesystem::path& /*executable*/,
                           const char* const* /*argv*/) const {
    // In a session of its own, a rank gets Ctrl-C once, from us, and not from the terminal too.
    bool ok = setsid() >= 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 &&
              dup2(what.stdout_fd, STDOUT_FILENO) >= 0 &&
              dup2(what.stderr_fd, STDERR_FILENO) >= 0 &&
              sigprocmask(SIG_SETMASK, &inherited.blocked_signals, nullptr) == 0 &&
              setrlimit(RLIMIT_NOFILE, &inherited.open_files) == 0 && bind_to_cpus();
    for (const int fd : what.inherited_fds) ok = ok && fcntl(fd, F_SETFD, 0) == 0;
    close_all_but(launcher.fd_whitelist);
    // If the launcher died before PR_SET_PDEATHSIG was set, that signal will never come.
    if (getppid() != launcher_pid) _exit(kExitLauncherFailed);
    return ok ? error_code() : error_code(errno, boost::system::system_category());
  }

  bool bind_to_cpus() const {
    std::array<cpu_set_t, 8> set{};  // One set holds only 1024 CPUs.
    for (const int cpu : what.cpus) CPU_SET_S(cpu, sizeof set, set.data());
    return what.cpus.empty() || sched_setaffinity(0, sizeof set, set.data()) == 0;
  }
};

}  // namespace

pid_t spawn(const Spawn& what, const InheritedState& inherited) {
  // Not the daemon's io_context: after a fork, Asio registers all of a context's descriptors again.
  static boost::asio::io_context idle;
  const ChildSetup setup{what, inherited};
  try {
    process::process child(idle, what.command.at(0), std::span(what.command).subspan(1),
                           process::process_environment(what.variables), setup);
    const pid_t pid = child.id();
    child.detach();
    return pid;
  } catch (const boost::system::system_error& error) {
    throw std::system_error(error.code().value(), std::generic_category());
  }
}

}  // namespace ddplaunch
