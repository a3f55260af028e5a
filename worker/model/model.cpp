#include "worker/model/model.h"

#include <ddplaunch/detail/tied_names.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>

#include <unordered_map>
#include <unordered_set>

#include "common/error.h"
#include "worker/compat/tensors.h"

namespace ddplaunch {
namespace {

std::vector<NamedTensor> list(detail::ModuleRef module, bool parameters) {
  std::vector<NamedTensor> all = tensors_of(module);
  std::erase_if(all, [&](const NamedTensor& named) { return named.is_parameter != parameters; });
  return all;
}

bool is_sparse_embedding(const torch::nn::Module& module) {
  const auto* embedding = module.as<torch::nn::Embedding>();
  const auto* bag = module.as<torch::nn::EmbeddingBag>();
  return (embedding != nullptr && embedding->options.sparse()) ||
         (bag != nullptr && bag->options.sparse());
}

// A weight that a sparse embedding shares with any other layer gets a dense gradient.
void mark_sparse_gradients(const torch::nn::Module& root, std::vector<NamedTensor>& parameters) {
  std::unordered_set<TensorId> dense;
  const auto visit = [&](const torch::nn::Module& module) {
    if (is_sparse_embedding(module)) return;
    for (const at::Tensor& parameter : module.parameters(/*recurse=*/false)) {
      dense.insert(id_of(parameter));
    }
  };
  visit(root);
  for (const auto& module : root.modules(/*include_self=*/false)) visit(*module);
  for (NamedTensor& parameter : parameters) {
    parameter.sparse_gradient = !dense.contains(id_of(parameter.tensor));
  }
}

}  // namespace

Model describe(torch::nn::Module& module) {
  Model model;
  model.name = module.name();
  model.parameters = list(module, /*parameters=*/true);
  mark_sparse_gradients(module, model.parameters);
  model.buffers = [buffers = list(module, /*parameters=*/false)] { return buffers; };
  const auto submodules = module.modules(/*include_self=*/false);
  model.training_modes =
      [weak = std::vector<std::weak_ptr<torch::nn::Module>>(submodules.begin(), submodules.end())] {
        std::uint64_t hash = 0;
        for (const auto& submodule : weak) {
          const auto alive = submodule.lock();
          hash = 3 * hash + (alive && alive->is_training() ? 1 : 0);
        }
        return hash;
      };
  model.move_to = [&module](c10::Device device) { module.to(device); };
  return model;
}

Model describe(const torch::jit::Module& module) {
  Model model;
  model.name = module.type()->name().value_or(c10::QualifiedName("Module")).name();
  model.parameters = list(module, /*parameters=*/true);
  const auto handle = std::make_shared<torch::jit::Module>(module);
  model.buffers = [handle] { return list(*handle, /*parameters=*/false); };
  model.training_modes = [handle] { return handle->is_training() ? 1 : 0; };
  model.move_to = [handle](c10::Device device) { handle->to(device); };
  model.is_module_held_elsewhere = [handle] { return has_other_handles(*handle); };
  return model;
}

std::vector<NamedTensor> tensors_of(detail::ModuleRef module) {
  std::vector<NamedTensor> all;
  std::unordered_map<TensorId, std::size_t> places;
  const auto add = [&](const std::string& name, const at::Tensor& tensor, bool is_parameter) {
    if (!tensor.defined()) return;
    const auto [place, is_new] = places.emplace(id_of(tensor), all.size());
    if (is_new) all.push_back({.names = {}, .tensor = tensor, .is_parameter = is_parameter});
    all[place->second].names.push_back(name);
  };
  if (const auto* in_cpp = module.written_in_cpp) {
    for (const auto& item : in_cpp->named_parameters()) add(item.key(), item.value(), true);
    for (const auto& item : in_cpp->named_buffers()) add(item.key(), item.value(), false);
    const auto add_tied = [&](const std::string& prefix, const torch::nn::Module& part) {
      const auto* tying = dynamic_cast<const detail::ModuleWithTiedNames*>(&part);
      if (tying == nullptr) return;
      for (const auto& [name, tensor] : tying->further_names) add(prefix + name, tensor, true);
    };
    add_tied("", *in_cpp);
    for (const auto& item : in_cpp->named_modules("", /*include_self=*/false)) {
      add_tied(item.key() + ".", **item);
    }
  } else if (const auto* scripted = module.scripted) {
    for (const auto& item : scripted->named_parameters()) add(item.name, item.value, true);
    for (const auto& item : scripted->named_buffers()) add(item.name, item.value, false);
  } else {
    throw Error("the module is null. Construct it first.");
  }
  return all;
}

at::Tensor checksum_of(const at::Tensor& tensor) {
  const at::Tensor values = tensor.detach().resolve_conj().resolve_neg();
  const at::Tensor dense = values.is_non_overlapping_and_dense() ? values : values.contiguous();
  const auto width = values.element_size();
  const at::ScalarType bits = width == 1 ? at::kChar : at::kShort;
  const at::ScalarType word = width >= 4 ? at::kInt : bits;
  return dense.as_strided({dense.numel()}, {1}).view(word).sum(word).to(at::kInt);
}

bool has_same_layout(const at::Tensor& tensor, const at::Tensor& parameter) {
  if (tensor.layout() != at::kStrided || tensor.device() != parameter.device() ||
      tensor.dtype() != parameter.dtype() || tensor.sizes() != parameter.sizes()) {
    return false;
  }
  for (std::int64_t dim = 0; dim < parameter.dim(); ++dim) {
    if (parameter.size(dim) > 1 && tensor.stride(dim) != parameter.stride(dim)) return false;
  }
  return true;
}

}  // namespace ddplaunch
