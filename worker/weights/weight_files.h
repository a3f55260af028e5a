#pragma once

#include <filesystem>

#include "worker/formats/stored_tensor.h"

namespace ddplaunch {

// The tensors at `path`, which is any file or folder that load_weights takes. Throws Error.
StoredTensors open_weights(const std::filesystem::path& path);

}  // namespace ddplaunch
