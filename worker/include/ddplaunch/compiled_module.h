#pragma once

#include <ddplaunch/detail/export.h>
#include <ddplaunch/detail/tied_names.h>
#include <ddplaunch/options.h>
#include <torch/nn/pimpl.h>

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace ddplaunch {
class CompiledModel;

// A model that Python's ddplaunch.export has written. Its parameters and buffers have Python's
// names, and autograd goes through it. The file holds native code: trust it as you would a program.
class DDPLAUNCH_API CompiledModuleImpl : public detail::ModuleWithTiedNames {
 public:
  // Reads the weights to the host. Collective if options.shard_blocks is set. Throws
  // PermanentFailure if the file is damaged, or was made for another LibTorch or processor.
  explicit CompiledModuleImpl(const std::filesystem::path& path,
                              const CompiledOptions& options = {});

  // Takes the example's tensors in their order, and returns the outputs in theirs.
  std::vector<torch::Tensor> forward(const std::vector<torch::Tensor>& inputs);
  // The same by name: those of Python's arguments, and the keys or fields of its result.
  std::map<std::string, torch::Tensor> forward_named(
      const std::map<std::string, torch::Tensor>& inputs);

 private:
  CompiledModuleImpl(std::shared_ptr<CompiledModel> model, const CompiledOptions& options);

  std::shared_ptr<CompiledModel> model_;
};

class CompiledModule : public torch::nn::ModuleHolder<CompiledModuleImpl> {
 public:
  explicit CompiledModule(const std::filesystem::path& path, const CompiledOptions& options = {})
      : ModuleHolder(std::make_shared<CompiledModuleImpl>(path, options)) {}
  // For `CompiledModule member = nullptr`, and for what register_module returns.
  CompiledModule(std::nullptr_t) : ModuleHolder(nullptr) {}
  CompiledModule(std::shared_ptr<CompiledModuleImpl> module) : ModuleHolder(std::move(module)) {}
};

}  // namespace ddplaunch
