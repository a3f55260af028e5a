#pragma once

#include <filesystem>
#include <string_view>

#include "common/error.h"
#include "worker/formats/stored_tensor.h"

// The files of Python's torch.save, and of LibTorch's torch::save, pickle_save and TorchScript.
namespace ddplaunch {

// The file is whole, but is of a kind that holds no weights that we can read.
class OtherFormat : public Error {
 public:
  using Error::Error;
};

// An exported model is such a file. It has these records beside its weights.
inline constexpr const char* kCompiledPrefix = "ddplaunch/";
inline constexpr const char* kCompiledManifestKey = "ddplaunch/manifest";

// Given a file's first bytes.
bool is_torch_file(std::string_view start);

// The values come to the host, whichever device they were saved from. Throws Error.
StoredTensors open_torch_file(const std::filesystem::path& path);

}  // namespace ddplaunch
