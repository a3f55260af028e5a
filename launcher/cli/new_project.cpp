#include <array>
#include <boost/algorithm/string/replace.hpp>
#include <fstream>
#include <iostream>

#include "common/error.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/embedded_files.h"

namespace ddplaunch {
namespace {

constexpr std::array kStarterFiles{"CMakeLists.txt", "train.cpp", "README.md", ".gitignore"};

// Makes the project find this installation of ddplaunch, which may not be on the PATH.
std::string with_our_prefix(std::string_view cmake_lists) {
  const std::string prefix =
      std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  return boost::replace_first_copy(
      std::string(cmake_lists), "find_package(ddplaunch REQUIRED)",
      fmt::format("find_package(ddplaunch REQUIRED HINTS [=[{}]=])", prefix));
}

}  // namespace

int run_new(const std::filesystem::path& folder) {
  std::error_code error;
  for (const char* name : kStarterFiles) {
    if (!exists(symlink_status(folder / name, error))) continue;
    throw Error(kExitUsage, "{} exists already, so nothing was written. Name another folder.",
                (folder / name).string());
  }
  create_directories(folder, error);
  for (const char* name : kStarterFiles) {
    const std::string text =
        with_our_prefix(embedded_file(fmt::format("examples/starter/{}", name)));
    if (!error && std::ofstream(folder / name) << text << std::flush) continue;
    throw Error(kExitUsage, "cannot write {}: {}. Name another folder.", (folder / name).string(),
                error ? error.message() : errno_text());
  }
  std::cout << fmt::format(
      "Wrote a trainer in {}. There, run:\n\n  cmake -B build\n  cmake --build build\n"
      "  ddplaunch --nproc 2 --device cpu build/train.so\n",
      folder.string());
  return kExitSuccess;
}

}  // namespace ddplaunch
