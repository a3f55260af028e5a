#pragma once

#include <ddplaunch/detail/export.h>
#include <ddplaunch/detail/module_ref.h>
#include <ddplaunch/options.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

// Reads and writes a module's parameters and buffers in the files that Python uses. Both calls take
// a module as Context::replicate does. They are collective only for a module with Sharded blocks
// or parallel layers: the export always, and the load if it checks the frozen parameters that a
// checkpoint leaves out.
namespace ddplaunch {

struct WeightsReport {
  std::vector<std::string> missing;     // In the module, and not in the file.
  std::vector<std::string> unexpected;  // In the file, and not in the module.
};

// Copies into the module's tensors, wherever they are, from safetensors (a file, an index or their
// folder), torch.save's or LibTorch's files, or a checkpoint. Runs no code from the file. Throws
// PermanentFailure, with nothing changed, if the file is malformed or does not fit.
DDPLAUNCH_API WeightsReport load_weights(detail::ModuleRef module,
                                         const std::filesystem::path& path,
                                         const WeightsOptions& options = {});

// Writes one safetensors file atomically. One rank's call is enough, unless the module has Sharded
// blocks or parallel layers. In that case every rank must call it, and rank 0 writes.
DDPLAUNCH_API void export_weights(detail::ModuleRef module, const std::filesystem::path& path);
DDPLAUNCH_API void export_weights(detail::ModuleRef module, const std::filesystem::path& path,
                                  const ExportOptions& options);

// Gets each name in the module. Returns its key in the file, or nothing to leave the tensor out.
using ExportFilter = std::function<std::optional<std::string>(const std::string& name)>;
DDPLAUNCH_API void export_weights(detail::ModuleRef module, const std::filesystem::path& path,
                                  const ExportOptions& options, const ExportFilter& filter);

}  // namespace ddplaunch
