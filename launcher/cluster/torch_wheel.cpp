#include "launcher/cluster/torch_wheel.h"

#include <filesystem>
#include <string>
#include <string_view>

#include "common/files.h"

namespace ddplaunch {
namespace {

std::string describe_torch_in(const std::filesystem::path& site_packages) {
  constexpr std::string_view kBefore = "__version__ = '";
  const std::string text = read_start_of(site_packages / "torch/version.py", 4096);
  const auto found = text.find(kBefore);
  if (found == std::string::npos) return "no torch";
  const auto start = found + kBefore.size();
  return "torch " + text.substr(start, text.find('\'', start) - start);
}

}  // namespace

std::optional<Error> torch_wheel_problem() {
  // NOLINTNEXTLINE(readability-redundant-string-init): it is empty except in a wheel.
  const std::string needed{DDPLAUNCH_TORCH_WHEEL};
  if (needed.empty()) return std::nullopt;
  const auto site_packages =
      std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path().parent_path();
  const std::string found = describe_torch_in(site_packages);
  if (found == "torch " + needed) return std::nullopt;
  return Error(kExitLauncherFailed,
               "this ddplaunch was built for torch {}, but {} has {}. To put it there, run: pip "
               "install --force-reinstall torch=={}",
               needed, site_packages.string(), found, DDPLAUNCH_LIBTORCH_VERSION);
}

}  // namespace ddplaunch
