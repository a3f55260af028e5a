#pragma once

#include <ddplaunch/detail/export.h>
#include <ddplaunch/detail/outputs.h>

#include <concepts>
#include <cstddef>
#include <functional>
#include <utility>
#include <vector>

namespace ddplaunch {
namespace detail {

using RunAgain = std::function<void(const std::vector<at::Tensor>& inputs)>;

DDPLAUNCH_API void run_without_activations(const std::vector<at::Tensor>& inputs,
                                           const Forward& forward, RunAgain again);

}  // namespace detail

// Activation checkpointing. Returns function(tensors...), and keeps none of the activations that
// backward needs. Backward runs a copy of `function` again, with the same random numbers, autocast
// and buffers. What the function captures by reference must live, unchanged, until then.
template <class Function, std::same_as<at::Tensor>... Tensors>
auto recompute(Function function, const Tensors&... tensors) {
  detail::RunAgain again = [function](const std::vector<at::Tensor>& inputs) {
    [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
      Function unused_so_far = function;
      unused_so_far(inputs[kIndex]...);
    }(std::index_sequence_for<Tensors...>());
  };
  return detail::with_outputs(
      [&](const detail::Forward& forward) {
        detail::run_without_activations({tensors...}, forward, std::move(again));
      },
      [&] { return function(tensors...); });
}

}  // namespace ddplaunch
