// The `ddplaunch` that pip puts in bin. It becomes the launcher, which lies in site-packages so
// that the worker finds torch. An entry point in Python would start later, and change signals.

#include <fmt/ranges.h>
#include <glob.h>
#include <unistd.h>

#include <filesystem>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "common/error.h"
#include "common/log.h"

namespace ddplaunch {
namespace {

namespace fs = std::filesystem;

std::string without_wildcards(const std::string& path) {
  std::string escaped;
  for (const char letter : path) {
    if (std::string_view("*?[\\").find(letter) != std::string_view::npos) escaped += '\\';
    escaped += letter;
  }
  return escaped;
}

fs::path find_launcher() {
  const std::string prefix = fs::read_symlink("/proc/self/exe").parent_path().parent_path();
  // The second place is that of pip install --target.
  const std::string pattern =
      without_wildcards(prefix) + "/{lib*/python3*/*-packages/,}ddplaunch/bin/ddplaunch";
  glob_t matches{};
  glob(pattern.c_str(), GLOB_BRACE, nullptr, &matches);
  std::set<std::string> launchers;  // lib64 is often a link to lib.
  for (const char* match : std::span(matches.gl_pathv, matches.gl_pathc)) {
    launchers.insert(fs::canonical(match));
  }
  globfree(&matches);
  if (launchers.empty()) {
    throw Error(kExitLauncherFailed,
                "no site-packages in {} has the launcher, so this command was copied there or is "
                "left over. Run pip install again, and link to the command instead of copying it.",
                prefix);
  }
  if (launchers.size() > 1) {
    throw Error(kExitLauncherFailed,
                "ddplaunch is installed for several versions of Python: {}. Run one of these by "
                "its path, or uninstall all and install one.",
                fmt::join(launchers, ", "));
  }
  return *launchers.begin();
}

int become_launcher(int argc, char** argv) {
  const fs::path launcher = find_launcher();
  if (argc == 2 && std::string_view(argv[1]) == "--print-package-folder") {  // For CMake.
    fmt::print("{}\n", launcher.parent_path().parent_path().string());
    return kExitSuccess;
  }
  execv(launcher.c_str(), argv);
  throw Error(kExitLauncherFailed, "cannot run {}: {}. Install ddplaunch again.", launcher.string(),
              errno_text());
}

}  // namespace
}  // namespace ddplaunch

int main(int argc, char** argv) {
  return ddplaunch::report_errors([&] { return ddplaunch::become_launcher(argc, argv); });
}
