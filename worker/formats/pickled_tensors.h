#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "worker/formats/dtypes.h"
#include "worker/formats/pickle.h"

// The tensors in a pickle of PyTorch's. Their values lie outside it, in storages.
namespace ddplaunch {

struct PickledTensor {
  std::string storage;
  const Dtype* dtype = nullptr;
  std::int64_t offset = 0;  // This and the strides count values, not bytes.
  std::vector<std::int64_t> shape{};
  std::vector<std::int64_t> strides{};
  std::uint64_t reach_bytes = 0;  // How large the storage must be.
  bool is_in_list = false;
};

// The dense tensors in dicts, lists and modules, by their keys and indices joined with dots. Throws
// Error.
std::map<std::string, PickledTensor> find_tensors(const pickle::Graph& graph);

// The bytes of one value, for every storage that the pickle refers to.
std::map<std::string, std::uint64_t> find_storages(const pickle::Graph& graph);

}  // namespace ddplaunch
