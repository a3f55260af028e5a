#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "worker/compiled/graph.h"
#include "worker/compiled/manifest.h"
#include "worker/formats/stored_tensor.h"

namespace ddplaunch {

// An open .ddpm file that this process can run. Each call throws PermanentFailure, with the file's
// name, if it is not.
class ModelFile {
 public:
  explicit ModelFile(std::filesystem::path path);

  const ddpm::Manifest& manifest() const { return manifest_; }
  std::vector<std::shared_ptr<const CompiledGraph>> read_graphs() const;
  // On the host, and with the strides that the code expects.
  at::Tensor read_state(const ddpm::StateEntry& entry) const;

 private:
  const StoredTensor& verified(const std::string& key) const;
  std::string read_bytes(const std::string& key) const;

  std::filesystem::path path_;
  StoredTensors records_;
  ddpm::Manifest manifest_;
};

}  // namespace ddplaunch
