#include "worker/compiled/library.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <sys/mman.h>

#include <filesystem>
#include <fstream>

#include "common/random.h"
#include "worker/compat/operator_modes.h"

namespace ddplaunch {
namespace {

std::string path_of(const FileDescriptor& file) {
  return fmt::format("/proc/self/fd/{}", file.get());
}

std::string_view without_stack(const std::exception& error) {
  const std::string_view text = error.what();
  return text.substr(0, text.find("\nException raised from"));
}

FileDescriptor file_in_memory(std::string_view content) {
  if (content.empty()) return {};
  FileDescriptor file(memfd_create("ddplaunch-compiled", MFD_CLOEXEC));
  if (!file || !(std::ofstream(path_of(file), std::ios::binary) << content << std::flush)) {
    throw Error("there is no room in memory for its code: {}.", errno_text());
  }
  return file;
}

}  // namespace

CompiledLibrary::CompiledLibrary(std::string_view library, std::string_view operators,
                                 std::string target)
    : library_(file_in_memory(library)),
      operators_(file_in_memory(operators)),
      target_(std::move(target)) {}

// LibTorch finds the list of operators by the library's name, so both need names for a moment.
std::unique_ptr<AotRunner> CompiledLibrary::load(c10::Device device, const std::string& name) const
    try {
  const auto stem =
      std::filesystem::temp_directory_path() / fmt::format("ddplaunch-{}", random_id());
  const std::filesystem::path library = stem.string() + ".so";
  const std::filesystem::path operators = stem.string() + ".json";
  const auto at_exit = c10::make_scope_exit([&] {
    unlink(library.c_str());
    unlink(operators.c_str());
  });
  std::filesystem::create_symlink(path_of(library_), library);
  if (operators_) std::filesystem::create_symlink(path_of(operators_), operators);
  return load_aot_library(library, target_, device);
} catch (const std::exception& error) {
  throw Error(
      "cannot load the code of {}: {}\nIt needs a TMPDIR that can be written, and a libstdc++ as "
      "new as that of the compiler that exported it.",
      name, without_stack(error));
}

std::vector<at::Tensor> CompiledLibrary::run(std::vector<at::Tensor> inputs, c10::Device device,
                                             const std::string& name) {
  const std::scoped_lock lock(mutex_);
  const c10::DeviceGuard own_device(device);
  const PlainKernels as_compiled;
  std::unique_ptr<AotRunner>& runner = runners_[device.index()];
  if (!runner) runner = load(device, name);
  try {
    return runner->boxed_run(std::move(inputs));
  } catch (const std::exception& error) {
    throw Error("the compiled code of {} has failed, perhaps for lack of memory: {}", name,
                without_stack(error));
  }
}

}  // namespace ddplaunch
