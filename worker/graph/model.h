#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/detail/module_ref.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace ddplaunch {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
  bool sparse_gradient = false;
};

// What a replica needs of a module, whether it is written in C++ or in TorchScript.
struct Model {
  std::string name;
  std::vector<NamedTensor> parameters;  // A tied parameter comes once, under its first name.
  std::function<std::vector<NamedTensor>()> buffers;  // TorchScript can replace them at any time.
  std::function<void(c10::Device)> move_to;           // Only while the module is known to live.
  std::shared_ptr<void> owner;
};

Model describe(torch::nn::Module& module);
Model describe(const torch::jit::Module& module);

// A parameter or a buffer. A tied one has several names.
struct ModuleTensor {
  std::vector<std::string> names;
  at::Tensor tensor;
  bool is_parameter = false;
};

// Throws Error for a null module.
std::vector<ModuleTensor> tensors_of(detail::ModuleRef module);

}  // namespace ddplaunch
