#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <string_view>

#include "common/debugger.h"
#include "common/environment.h"
#include "common/error.h"
#include "common/log.h"
#include "launcher/cli/commands.h"
#include "launcher/cluster/program.h"

namespace ddplaunch {
namespace {

[[noreturn]] void exec_under_debugger(char** command) {
  await_debugger();
  execv(command[0], command);
  throw Error(kExitCannotRun, "cannot run {}: {}.", command[0], errno_text());
}

int launch(int argc, char** argv) {
  if (argc > 2 && std::string_view(argv[1]) == kAwaitDebuggerArgument) {
    exec_under_debugger(argv + 2);
  }
  // If our parent ignored SIGCHLD, the kernel would discard the ranks' exit codes.
  std::signal(SIGCHLD, SIG_DFL);
  // If our parent closed one of these, our next file would get its number and the job's output.
  for (const int standard : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(standard, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }

  const Variables environment = process_environment();
  const auto line = parse_command_line({argv + 1, argv + argc}, environment);
  if (!line) return kExitSuccess;
  if (line->query) return run_query(*line->query, environment);
  if (line->inspection) return run_inspect(*line->inspection);
  if (line->new_project) return run_new(*line->new_project);
  if (line->check) return run_check(*line, *line->check, DDPLAUNCH_WORKER_HAS_CUDA, environment);
  return run_program(*line, DDPLAUNCH_WORKER_HAS_CUDA, environment);
}

}  // namespace
}  // namespace ddplaunch

int main(int argc, char** argv) {
  return ddplaunch::report_errors([&] { return ddplaunch::launch(argc, argv); });
}
