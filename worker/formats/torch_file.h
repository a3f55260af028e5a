#pragma once

#include <filesystem>
#include <string_view>

#include "worker/formats/stored_tensor.h"

// The files of Python's torch.save, and of LibTorch's torch::save, pickle_save and TorchScript.
namespace ddplaunch {

// Given a file's first bytes.
bool is_torch_file(std::string_view start);

// The values come to the host, whichever device they were saved from. Throws Error.
StoredTensors open_torch_file(const std::filesystem::path& path);

}  // namespace ddplaunch
