#include "worker/graph/model.h"

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>

#include <unordered_map>
#include <unordered_set>

#include "common/error.h"

namespace ddplaunch {
namespace {

std::vector<NamedTensor> without_repeats(const std::vector<NamedTensor>& tensors) {
  std::vector<NamedTensor> distinct;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const NamedTensor& named : tensors) {
    if (named.tensor.defined() && seen.insert(named.tensor.unsafeGetTensorImpl()).second) {
      distinct.push_back(named);
    }
  }
  return distinct;
}

std::vector<NamedTensor> list(const torch::OrderedDict<std::string, at::Tensor>& tensors) {
  std::vector<NamedTensor> listed;
  for (const auto& item : tensors) listed.push_back({item.key(), item.value()});
  return without_repeats(listed);
}

template <class ScriptSlots>
std::vector<NamedTensor> list(const ScriptSlots& tensors) {
  std::vector<NamedTensor> listed;
  for (const auto& item : tensors) listed.push_back({item.name, item.value});
  return without_repeats(listed);
}

bool is_sparse_embedding(const torch::nn::Module& module) {
  const auto* embedding = module.as<torch::nn::Embedding>();
  const auto* bag = module.as<torch::nn::EmbeddingBag>();
  return (embedding != nullptr && embedding->options.sparse()) ||
         (bag != nullptr && bag->options.sparse());
}

// A weight that a sparse embedding shares with any other layer gets a dense gradient.
void mark_sparse_gradients(const torch::nn::Module& root, std::vector<NamedTensor>& parameters) {
  std::unordered_set<const c10::TensorImpl*> dense;
  const auto visit = [&](const torch::nn::Module& module) {
    if (is_sparse_embedding(module)) return;
    for (const at::Tensor& parameter : module.parameters(/*recurse=*/false)) {
      dense.insert(parameter.unsafeGetTensorImpl());
    }
  };
  visit(root);
  for (const auto& module : root.modules(/*include_self=*/false)) visit(*module);
  for (NamedTensor& parameter : parameters) {
    parameter.sparse_gradient = !dense.contains(parameter.tensor.unsafeGetTensorImpl());
  }
}

}  // namespace

Model describe(torch::nn::Module& module) {
  Model model;
  model.name = module.name();
  model.parameters = list(module.named_parameters());
  mark_sparse_gradients(module, model.parameters);
  model.buffers = [buffers = list(module.named_buffers())] { return buffers; };
  model.move_to = [&module](c10::Device device) { module.to(device); };
  return model;
}

Model describe(const torch::jit::Module& module) {
  Model model;
  model.name = module.type()->name().value_or(c10::QualifiedName("Module")).name();
  model.parameters = list(module.named_parameters());
  model.buffers = [module] { return list(module.named_buffers()); };
  model.move_to = [handle = module](c10::Device device) mutable { handle.to(device); };
  return model;
}

std::vector<ModuleTensor> tensors_of(detail::ModuleRef module) {
  std::vector<ModuleTensor> all;
  std::unordered_map<const c10::TensorImpl*, std::size_t> places;
  const auto add = [&](const std::string& name, const at::Tensor& tensor, bool is_parameter) {
    if (!tensor.defined()) return;
    const auto [place, is_new] = places.emplace(tensor.unsafeGetTensorImpl(), all.size());
    if (is_new) all.push_back({.names = {}, .tensor = tensor, .is_parameter = is_parameter});
    all[place->second].names.push_back(name);
  };
  if (const auto* in_cpp = module.written_in_cpp) {
    for (const auto& item : in_cpp->named_parameters()) add(item.key(), item.value(), true);
    for (const auto& item : in_cpp->named_buffers()) add(item.key(), item.value(), false);
  } else if (const auto* scripted = module.scripted) {
    for (const auto& item : scripted->named_parameters()) add(item.name, item.value, true);
    for (const auto& item : scripted->named_buffers()) add(item.name, item.value, false);
  } else {
    throw Error("the module is null. Construct it first.");
  }
  return all;
}

}  // namespace ddplaunch
