#include "worker/runtime/trainer_library.h"

#include <ddplaunch/detail/stamp.h>
#include <dlfcn.h>
#include <fmt/ranges.h>

#include <boost/core/demangle.hpp>
#include <string>
#include <string_view>

#include "common/error.h"
#include "proto/trainer_note.h"

namespace ddplaunch {
namespace {

Error load_error(const std::filesystem::path& path, const std::string& reason) {
  constexpr std::string_view kUndefined = "undefined symbol: ";
  if (const auto found = reason.find(kUndefined); found != std::string::npos) {
    return Error(kExitCannotRun,
                 "{} uses {}, which nothing defines. Add the source file or library that has it to "
                 "the trainer's CMake target.",
                 path.string(), boost::core::demangle(reason.c_str() + found + kUndefined.size()));
  }
  return Error(kExitCannotRun, "cannot load {}: {}. ldd lists the libraries that it needs.",
               path.string(), reason);
}

}  // namespace

void require_matching_trainer(const std::filesystem::path& path) {
  const auto theirs = proto::find_trainer_note(path);
  if (!theirs) {
    throw Error(kExitCannotRun,
                "{} has no entry point. Write int train(ddplaunch::Context& ctx), and "
                "DDPLAUNCH_MAIN(train) below it.",
                path.string());
  }
  using detail::Stamp;
  const Stamp ours;
  const auto refuse = [&](const char* part, const Stamp::Version& built,
                          const Stamp::Version& run) {
    return Error(
        kExitCannotRun,
        "{0} was built with {1} {2}, but this worker runs {1} {3}. Build it again, against "
        "this installation of ddplaunch.",
        path.string(), part, fmt::join(built, "."), fmt::join(run, "."));
  };
  // LibTorch promises no binary compatibility at all. Ours holds within a minor version.
  if (theirs->libtorch != ours.libtorch) throw refuse("LibTorch", theirs->libtorch, ours.libtorch);
  if (theirs->ddplaunch[0] != ours.ddplaunch[0] || theirs->ddplaunch[1] != ours.ddplaunch[1]) {
    throw refuse("ddplaunch", theirs->ddplaunch, ours.ddplaunch);
  }
}

TrainerEntry load_trainer(const std::filesystem::path& path) {
  require_matching_trainer(path);
  // With a relative path, dlopen would search the library path. Without RTLD_NOW, a missing symbol
  // would fail only when it is called.
  void* library = dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "ddplaunch_main") : nullptr;
  if (entry == nullptr) throw load_error(path, dlerror());
  return reinterpret_cast<TrainerEntry>(entry);
}

}  // namespace ddplaunch
