#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/detail/module_ref.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace ddplaunch {

// A parameter or a buffer. A tied one is listed once, and has several names.
struct NamedTensor {
  std::vector<std::string> names;
  at::Tensor tensor;
  bool is_parameter = false;
  bool sparse_gradient = false;  // Set only in a Model.

  const std::string& name() const { return names[0]; }
};

// Throws Error for a null module.
std::vector<NamedTensor> tensors_of(detail::ModuleRef module);

// What a replica needs of a module, whether it is written in C++ or in TorchScript.
struct Model {
  std::string name;
  std::vector<NamedTensor> parameters;
  std::function<std::vector<NamedTensor>()> buffers;  // TorchScript can replace them at any time.
  std::function<void(c10::Device)> move_to;           // Valid only while the module is alive.
  std::function<std::uint64_t()> training_modes;      // A hash of the submodules' is_training().
  // Set if these functions keep the module alive, and so its references to the parameters.
  std::function<bool()> is_module_held_elsewhere;
  std::shared_ptr<torch::nn::Module> owner;  // The trainer may keep only a plain reference.
};

Model describe(torch::nn::Module& module);
Model describe(const torch::jit::Module& module);

// Whether both tensors have one device, dtype and shape, and their values in one memory order.
bool has_same_layout(const at::Tensor& tensor, const at::Tensor& parameter);

// Adds the values' bits as integers that wrap around. That is exact in any order, and takes one
// pass and no memory. The result is an int on the tensor's device.
at::Tensor checksum_of(const at::Tensor& tensor);

}  // namespace ddplaunch
