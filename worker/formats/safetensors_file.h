#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "worker/formats/safetensors.h"
#include "worker/formats/stored_tensor.h"

namespace ddplaunch {

// Reads and checks the header. Throws Error.
StoredTensors open_safetensors(const std::filesystem::path& path);
// The same for a file of `size` bytes that is not on disk. The tensors keep `read`.
using ReadAt = std::function<void(std::uint64_t offset, std::span<char> into)>;
StoredTensors open_safetensors(const ReadAt& read, std::uint64_t size);

// Why safetensors cannot hold this tensor, as in "is sparse".
std::optional<std::string> why_unsavable(const at::Tensor& tensor);

// A file that will be written: first `head`, and then each field's values.
struct SafetensorsPlan {
  // Throws an Error with the name of a tensor that cannot be saved.
  explicit SafetensorsPlan(std::map<std::string, at::Tensor> named);

  // Puts a field's bytes at `place`, from whichever device they are on.
  void copy_out(const safetensors::Field& field, char* place, bool non_blocking = false) const;

  std::map<std::string, at::Tensor> tensors;
  std::vector<safetensors::Field> fields;
  std::string head;
  std::uint64_t data_bytes = 0;
};

}  // namespace ddplaunch
