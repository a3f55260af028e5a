#pragma once

#include <torch/csrc/autograd/edge.h>

#include <memory>
#include <torch/csrc/distributed/c10d/reducer.hpp>
#include <type_traits>
#include <utility>
#include <vector>

// What differs between the LibTorch versions that we build with, found by asking the compiler.
namespace ddplaunch {

// A std::shared_ptr in 2.10 and a c10::intrusive_ptr in 2.14.
using NodePtr = decltype(torch::autograd::Edge::function);

template <class Derived, class Pointer = NodePtr, class... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<torch::autograd::Node>>) {
    return std::make_shared<Derived>(std::forward<Arguments>(arguments)...);
  } else {
    return c10::make_intrusive<Derived>(std::forward<Arguments>(arguments)...);
  }
}

// These two have new names in 2.14.
template <class ProcessGroup>
auto reduce_scatter_flat(ProcessGroup& group, at::Tensor output, at::Tensor input) {
  if constexpr (requires { &ProcessGroup::reduce_scatter_single; }) {
    return group.reduce_scatter_single(output, input);
  } else {
    return group._reduce_scatter_base(output, input);
  }
}

template <class ProcessGroup>
auto all_gather_flat(ProcessGroup& group, at::Tensor output, at::Tensor input) {
  if constexpr (requires { &ProcessGroup::all_gather_single; }) {
    return group.all_gather_single(output, input);
  } else {
    return group._allgather_base(output, input);
  }
}

// Takes the 11 arguments of 2.10. Later versions add a list of sizes, which we leave empty.
template <class... Arguments>
std::unique_ptr<c10d::Reducer> make_reducer(Arguments&&... arguments) {
  if constexpr (std::is_constructible_v<c10d::Reducer, Arguments...>) {
    return std::make_unique<c10d::Reducer>(std::forward<Arguments>(arguments)...);
  } else {
    return std::make_unique<c10d::Reducer>(std::forward<Arguments>(arguments)...,
                                           std::vector<std::int64_t>());
  }
}

}  // namespace ddplaunch
