#pragma once

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <memory>

namespace ddplaunch {

using SavedTensorHooks = torch::autograd::SavedVariableHooks;
// Returns the hooks for a tensor that this thread saves for backward, or null to save it as usual.
using MakeSavedTensorHooks = std::unique_ptr<SavedTensorHooks> (*)();

// The C++ counterpart of Python's saved_tensors_hooks. Autograd asks its engine for them, and the
// stock engine has none. So this replaces the engine, as importing torch in Python does.
template <MakeSavedTensorHooks kMake>
void install_saved_tensor_hooks() {
  struct EngineWithHooks final : torch::autograd::Engine {
    std::unique_ptr<SavedTensorHooks> get_default_saved_variable_hooks() override {
      return kMake();
    }
  };
  torch::autograd::set_default_engine_stub([]() -> torch::autograd::Engine& {
    static EngineWithHooks engine;
    return engine;
  });
}

// Whether the backward that is running has retain_graph.
inline bool backward_retains_graph() {
  return torch::autograd::get_current_graph_task_keep_graph();
}

}  // namespace ddplaunch
