#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/detail/export.h>

#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

namespace ddplaunch {
namespace detail {

class StepGraph;
using StepFunction = std::function<at::Tensor(const std::vector<at::Tensor>& inputs)>;

DDPLAUNCH_API at::Tensor run_captured(StepGraph& graph, std::vector<at::Tensor> inputs,
                                      const StepFunction& function);

template <class Function, std::size_t... kIndex>
StepFunction with_listed_inputs(Function& function, std::index_sequence<kIndex...> /*places*/) {
  return [&function]([[maybe_unused]] const std::vector<at::Tensor>& inputs) -> at::Tensor {
    if constexpr (std::is_void_v<decltype(function(inputs[kIndex]...))>) {
      function(inputs[kIndex]...);
      return {};
    } else {
      return function(inputs[kIndex]...);
    }
  };
}

}  // namespace detail

// A training step that runs as a CUDA graph. Made by Context::capture.
template <class Function>
class CapturedStep {
 public:
  CapturedStep(std::shared_ptr<detail::StepGraph> graph, Function function)
      : graph_(std::move(graph)), function_(std::move(function)) {}
  CapturedStep(CapturedStep&&) = default;

  // Collective. Has the effect of function(tensors...), and returns its tensor without a graph. The
  // result is undefined if the function returns nothing.
  template <std::same_as<at::Tensor>... Tensors>
  at::Tensor operator()(const Tensors&... tensors) {
    return detail::run_captured(
        *graph_, {tensors...},
        detail::with_listed_inputs(function_, std::index_sequence_for<Tensors...>()));
  }

 private:
  std::shared_ptr<detail::StepGraph> graph_;
  Function function_;
};

}  // namespace ddplaunch
