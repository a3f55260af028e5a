#include <ddplaunch/compiled_module.h>
#include <ddplaunch/context.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "worker/compiled/model.h"
#include "worker/runtime/runtime.h"

namespace ddplaunch {

CompiledModuleImpl::CompiledModuleImpl(const std::filesystem::path& path,
                                       const CompiledOptions& options)
    : CompiledModuleImpl(std::make_shared<CompiledModel>(path), options) {}

CompiledModuleImpl::CompiledModuleImpl(std::shared_ptr<CompiledModel> model,
                                       const CompiledOptions& options)
    : ModuleWithTiedNames(model->manifest().class_name), model_(std::move(model)) {
  const Context* ctx = options.shard_blocks;
  model_->load_into(*this, ctx != nullptr ? &detail::runtime_of(*ctx).parallel : nullptr,
                    options.recompute_blocks);
}

std::vector<torch::Tensor> CompiledModuleImpl::forward(const std::vector<torch::Tensor>& inputs) {
  return model_->forward(model_->mode_of(*this), inputs);
}

std::map<std::string, torch::Tensor> CompiledModuleImpl::forward_named(
    const std::map<std::string, torch::Tensor>& inputs) {
  const auto names = model_->manifest().inputs | std::views::transform(&ddpm::Input::name);
  if (!std::ranges::is_permutation(names, inputs | std::views::keys)) {
    throw Error("{} takes the inputs {}, and gets {}. Give exactly the tensors of the example.",
                name(), fmt::join(names, ", "), fmt::join(inputs | std::views::keys, ", "));
  }
  Tensors in_order;
  for (const std::string& name : names) in_order.push_back(inputs.at(name));
  const ddpm::Mode& mode = model_->mode_of(*this);
  const Tensors outputs = model_->forward(mode, in_order);
  std::map<std::string, torch::Tensor> named;
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    named[mode.output_names.at(index)] = outputs[index];
  }
  return named;
}

}  // namespace ddplaunch
