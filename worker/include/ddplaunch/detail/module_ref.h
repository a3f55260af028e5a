#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <concepts>
#include <memory>

namespace torch::jit {
struct Module;
}  // namespace torch::jit

namespace ddplaunch::detail {

// A module, in any of the ways that a trainer may hold one. At most one pointer is set.
struct ModuleRef {
  ModuleRef(const torch::nn::Module& module) : written_in_cpp(&module) {}
  ModuleRef(const torch::jit::Module& module) : scripted(&module) {}
  template <std::derived_from<torch::nn::Module> Contained>
  ModuleRef(const std::shared_ptr<Contained>& module) : written_in_cpp(module.get()) {}
  template <class Contained>
  ModuleRef(const torch::nn::ModuleHolder<Contained>& module)
      : written_in_cpp(module.is_empty() ? nullptr : module.get()) {}

  const torch::nn::Module* written_in_cpp = nullptr;
  const torch::jit::Module* scripted = nullptr;
};

}  // namespace ddplaunch::detail
