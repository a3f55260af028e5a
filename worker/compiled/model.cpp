#include "worker/compiled/model.h"

#include <ATen/autocast_mode.h>
#include <ddplaunch/detail/sharded_module.h>
#include <ddplaunch/recompute.h>
#include <fmt/ranges.h>
#include <malloc.h>

#include <algorithm>

#include "worker/compat/operator_modes.h"
#include "worker/device/cuda_facts.h"
#include "worker/device/device.h"

namespace ddplaunch {
namespace {

// A result that no later call reads can be freed at once, which matters without gradients.
std::map<std::size_t, std::size_t> count_readers(const ddpm::Mode& mode) {
  std::map<std::size_t, std::size_t> readers;
  const auto count = [&](const std::vector<ddpm::Source>& sources) {
    for (const auto& [kind, index] : sources) {
      if (kind == "result") ++readers[index];
    }
  };
  for (const ddpm::Call& call : mode.calls) count(call.inputs);
  count(mode.outputs);
  return readers;
}

std::vector<at::Tensor*> pointers_to(Tensors& tensors) {
  std::vector<at::Tensor*> pointers;
  detail::find_outputs(tensors, pointers);
  return pointers;
}

}  // namespace

CompiledModel::CompiledModel(const std::filesystem::path& path)
    : file_(std::make_unique<ModelFile>(path)),
      name_(path.string()),
      manifest_(file_->manifest()),
      graphs_(file_->read_graphs()),
      state_(manifest_.state.size()) {}

void CompiledModel::load_into(detail::ModuleWithTiedNames& root, DataParallel* sharding,
                              bool recompute) {
  const auto& calls = manifest_.modes.begin()->second.calls;
  if ((sharding != nullptr || recompute) &&
      std::ranges::all_of(calls, &std::string::empty, &ddpm::Call::block)) {
    throw Error(kExitUsage,
                "{} has no blocks to shard or recompute. Export it with blocks=, and the class of "
                "its repeated layers.",
                name_);
  }
  recompute_ = recompute;
  const c10::InferenceMode usable_in_graphs(false);
  if (sharding != nullptr) shard_blocks(*sharding);
  for (std::size_t index = 0; index < state_.size(); ++index) {
    State& state = state_[index];
    if (!state.full.defined()) {
      state.registered = state.full = file_->read_state(manifest_.state[index]);
    }
    state.dtype = state.registered.scalar_type();
  }
  file_.reset();
  register_state(root);
}

void CompiledModel::shard_blocks(DataParallel& parallel) {
  fsdp_ = &parallel.fsdp();
  // FSDP prefetches a block only if it was made after the one that runs.
  for (const auto& [mode_name, mode] : manifest_.modes) {
    for (const ddpm::Call& call : mode.calls) {
      if (call.block.empty() || blocks_.contains(call.block)) continue;
      torch::nn::Module block(call.block);
      std::vector<State*> members;
      for (std::size_t index = 0; index < state_.size(); ++index) {
        const ddpm::StateEntry& entry = manifest_.state[index];
        if (entry.block != call.block) continue;
        std::string key = entry.names[0];
        std::ranges::replace(key, '.', '/');
        state_[index].full =
            block.register_parameter(key, file_->read_state(entry), entry.requires_grad);
        members.push_back(&state_[index]);
      }
      if (members.empty()) continue;
      const FsdpScheduler::Block& sharded = blocks_[call.block] = parallel.shard(block);
      for (State* member : members) member->registered = sharded->shard_for(member->full);
      malloc_trim(0);
    }
  }
}

void CompiledModel::register_state(detail::ModuleWithTiedNames& root) {
  for (std::size_t index = 0; index < state_.size(); ++index) {
    const ddpm::StateEntry& entry = manifest_.state[index];
    if (entry.kind != "parameter" && entry.kind != "buffer") continue;
    const at::Tensor& tensor = state_[index].registered;
    torch::nn::Module* parent = &root;
    std::string rest = entry.names[0];
    for (std::size_t dot = 0; (dot = rest.find('.')) != std::string::npos; rest.erase(0, dot + 1)) {
      const std::string key = rest.substr(0, dot);
      const auto children = parent->named_children();
      parent = children.contains(key)
                   ? children[key].get()
                   : submodules_
                         .emplace_back(parent->register_module(
                             key, std::make_shared<detail::ModuleOfShards>("Module")))
                         .get();
    }
    entry.kind == "parameter" ? parent->register_parameter(rest, tensor, entry.requires_grad)
                              : parent->register_buffer(rest, tensor);
    for (std::size_t other = 1; other < entry.names.size(); ++other) {
      root.further_names.emplace_back(entry.names[other], tensor);
    }
  }
}

const ddpm::Mode& CompiledModel::mode_of(const torch::nn::Module& root) const {
  if (std::ranges::any_of(submodules_, [&](const auto& submodule) {
        return submodule->is_training() != root.is_training();
      })) {
    throw Error(
        "a submodule of {} has another mode than the whole, which compiled code cannot follow. Set "
        "that submodule's mode in Python, before the export.",
        name_);
  }
  const char* wanted = root.is_training() ? "train" : "eval";
  const auto found = manifest_.modes.find(wanted);
  if (found != manifest_.modes.end()) return found->second;
  throw Error("{} was exported without the mode '{}'. Add it to modes=, or call {}().", name_,
              wanted, manifest_.modes.begin()->first);
}

DynamicSizes CompiledModel::check_inputs(const ddpm::Mode& mode, const Tensors& inputs) const try {
  if (inputs.size() != manifest_.inputs.size()) {
    std::vector<std::string> names;
    names.reserve(manifest_.inputs.size());
    for (const ddpm::Input& input : manifest_.inputs) names.push_back(input.name);
    throw Error("it takes the inputs {}, and gets {} of them.", fmt::join(names, ", "),
                inputs.size());
  }
  std::vector<std::vector<std::int64_t>> shapes;
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    const at::Tensor& input = inputs[index];
    const ddpm::Input& wanted = manifest_.inputs[index];
    if (!input.defined() || input.layout() != at::kStrided || input.is_nested()) {
      throw Error("input '{}' is undefined or not dense. Give a tensor like the example.",
                  wanted.name);
    }
    if (input.scalar_type() != ddpm::dtype_named(wanted.dtype)) {
      throw Error("input '{}' is {}, but was exported as {}. Convert it with to().", wanted.name,
                  toString(input.scalar_type()), toString(ddpm::dtype_named(wanted.dtype)));
    }
    if (input.device() != inputs[0].device()) {
      throw Error("input '{}' is on {}, and the first input is on {}. Move both to ctx.device().",
                  wanted.name, input.device().str(), inputs[0].device().str());
    }
    if (at::GradMode::is_enabled() && input.requires_grad() && !wanted.requires_grad) {
      throw Error(
          "input '{}' needs a gradient, which the code does not compute. Export it with an example "
          "that has requires_grad, or detach it.",
          wanted.name);
    }
    shapes.push_back(input.sizes().vec());
  }
  return ddpm::match_shapes(manifest_.inputs, mode, shapes);
} catch (const Error& error) {
  throw Error("cannot call {}: {}", name_, error.what());
}

void CompiledModel::check_device(c10::Device device) {
  const ddpm::Target& target = manifest_.target;
  if (checked_device_ != device) {
    const std::optional<GpuFacts> gpu = gpu_facts(device);
    if (target.device != c10::DeviceTypeName(device.type(), /*lower_case=*/true) ||
        (gpu && gpu->architecture != target.gpu)) {
      throw Error(
          "{} was compiled for {}, and its inputs are on {}{}. Export the model on the kind of "
          "device that trains it.",
          name_, target.gpu.empty() ? target.device : target.gpu + " GPUs", device.str(),
          gpu ? fmt::format(" ({}, {})", gpu->model, gpu->architecture) : "");
    }
    checked_device_ = device;
  }
  if (!at::autocast::is_autocast_enabled(device.type())) return;
  const at::ScalarType wanted = at::autocast::get_autocast_dtype(device.type());
  if (!manifest_.autocast.empty() && ddpm::dtype_named(manifest_.autocast) == wanted) return;
  throw Error(
      "{} runs under autocast to {}, but its code has {}. Export it with the same autocast=, or "
      "call it under ctx.autocast(torch::kFloat).",
      name_, toString(wanted),
      manifest_.autocast.empty() ? "no casts" : "casts to " + manifest_.autocast);
}

void CompiledModel::check_state(c10::Device device) {
  for (std::size_t index = 0; index < state_.size(); ++index) {
    const ddpm::StateEntry& entry = manifest_.state[index];
    if (entry.kind == "host_constant") continue;
    State& state = state_[index];
    const at::Tensor& tensor = state.registered;
    if (tensor.device() != device && entry.kind == "constant") {
      const ObserveOperators once_only(nullptr);
      const c10::InferenceMode usable_in_graphs(false);
      state.registered = state.full = tensor.to(device);
    }
    if (tensor.device() != device) {
      throw Error("{} '{}' of {} is on {}, and the inputs are on {}. Call ctx.replicate first.",
                  entry.kind, entry.names[0], name_, tensor.device().str(), device.str());
    }
    // Inside a Sharded, gather_16_bit gives the matrices autocast's dtype.
    const bool is_gathered = entry.kind == "parameter" && tensor.dim() > 1 &&
                             !manifest_.autocast.empty() &&
                             tensor.scalar_type() == ddpm::dtype_named(manifest_.autocast);
    if (tensor.scalar_type() != state.dtype && !is_gathered) {
      throw Error("{} '{}' of {} is {}, but was exported as {}. Convert the model in Python.",
                  entry.kind, entry.names[0], name_, toString(tensor.scalar_type()),
                  toString(state.dtype));
    }
    if (at::GradMode::is_enabled() && tensor.requires_grad() && !entry.requires_grad) {
      throw Error(
          "{} '{}' of {} was frozen at the export, so the code computes no gradient for it. Export "
          "the model with it trainable, and freeze it in C++ where you need that.",
          entry.kind, entry.names[0], name_);
    }
  }
}

Tensors CompiledModel::run(const ddpm::Call& call, const Tensors& arguments,
                           const DynamicSizes& sizes, c10::Device device) {
  const std::shared_ptr<const CompiledGraph>& graph = graphs_.at(call.graph);
  Tensors results;
  const detail::Forward plain = [&] {
    results = graph->call(arguments, sizes, device);
    return pointers_to(results);
  };
  const detail::Forward recomputed = [&] {
    // The weights are captured, because FSDP frees them between the two runs.
    Tensors weights = arguments;
    Tensors activations(arguments.size());
    for (std::size_t index = 0; index < arguments.size(); ++index) {
      if (call.inputs[index].first != "state") std::swap(weights[index], activations[index]);
    }
    detail::run_without_activations(activations, plain, [=](Tensors again) {
      for (std::size_t index = 0; index < again.size(); ++index) {
        if (weights[index].defined()) again[index] = weights[index];
      }
      graph->call(std::move(again), sizes, device);
    });
    return pointers_to(results);
  };
  const detail::Forward& forward = recompute_ && !call.block.empty() ? recomputed : plain;
  if (const auto block = blocks_.find(call.block); block != blocks_.end()) {
    fsdp_->run_forward(block->second, forward);
  } else {
    forward();
  }
  return results;
}

Tensors CompiledModel::forward(const ddpm::Mode& mode, const Tensors& inputs) {
  const DynamicSizes sizes = check_inputs(mode, inputs);
  const c10::Device device = inputs[0].device();
  adopt_thread(device);
  check_device(device);
  check_state(device);

  Tensors results;
  std::map<std::size_t, std::size_t> readers = count_readers(mode);
  const auto take = [&](const std::vector<ddpm::Source>& sources) {
    Tensors taken;
    for (const auto& [kind, index] : sources) {
      if (kind == "result") {
        taken.push_back(--readers[index] > 0 ? results.at(index) : std::move(results.at(index)));
      } else {
        taken.push_back(kind == "state" ? state_.at(index).full : inputs.at(index));
      }
    }
    return taken;
  };
  for (const ddpm::Call& call : mode.calls) {
    std::ranges::move(run(call, take(call.inputs), sizes, device), std::back_inserter(results));
  }
  return take(mode.outputs);
}

}  // namespace ddplaunch
