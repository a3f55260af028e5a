#pragma once

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <memory>

namespace ddplaunch {

using SavedTensorHooks = torch::autograd::SavedVariableHooks;
// Returns the hooks for a tensor that this thread saves for backward, or null to save it as usual.
using MakeSavedTensorHooks = std::unique_ptr<SavedTensorHooks> (*)();

// The C++ counterpart of Python's saved_tensors_hooks. Autograd asks the default engine for them,
// and the stock engine has none. Only a process's first engine gets threads for the devices, so
// ours leaves the backward itself to the engine that it replaces.
template <MakeSavedTensorHooks kMake>
void install_saved_tensor_hooks() {
  using torch::autograd::edge_list;
  using torch::autograd::Engine;
  using torch::autograd::variable_list;
  struct EngineWithHooks final : Engine {
    std::unique_ptr<SavedTensorHooks> get_default_saved_variable_hooks() override {
      auto hooks = kMake();
      return hooks ? std::move(hooks) : replaced.get_default_saved_variable_hooks();
    }
    variable_list execute(const edge_list& roots, const variable_list& inputs, bool keep_graph,
                          bool create_graph, bool accumulate_grad,
                          const edge_list& outputs) override {
      return replaced.execute(roots, inputs, keep_graph, create_graph, accumulate_grad, outputs);
    }

    Engine& replaced = get_default_engine();
  };
  static Engine* const engine = new EngineWithHooks;  // Static destructors may still use it.
  torch::autograd::set_default_engine_stub([]() -> Engine& { return *engine; });
}

// Whether the backward that is running has retain_graph.
inline bool backward_retains_graph() {
  return torch::autograd::get_current_graph_task_keep_graph();
}

}  // namespace ddplaunch
