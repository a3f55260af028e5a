#pragma once

#include <ddplaunch/detail/batch.h>

#include <functional>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

namespace ddplaunch::detail {

// Runs a function of the trainer's, and returns pointers to the tensors in its result.
using Forward = std::function<std::vector<at::Tensor*>()>;

template <class T>
void find_outputs(T& part, std::vector<at::Tensor*>& found) {
  if constexpr (std::same_as<T, at::Tensor>) {
    found.push_back(&part);
  } else if constexpr (kIsA<T, std::tuple> || kIsA<T, std::pair>) {
    std::apply([&](auto&... parts) { (find_outputs(parts, found), ...); }, part);
  } else if constexpr (kIsA<T, std::vector>) {
    for (auto& element : part) find_outputs(element, found);
  } else if constexpr (kIsA<T, std::optional>) {
    if (part) find_outputs(*part, found);
  } else {
    static_assert(PlainValue<T>,
                  "ddplaunch cannot find the tensors in what this function returns. Return "
                  "tensors, or tuples, vectors or optionals of them.");
  }
}

// Lets `run` call `function` and replace the tensors in its result. Returns that result.
template <class Run, class Function>
auto with_outputs(Run run, Function function) {
  std::optional<decltype(function())> result;
  run([&] {
    std::vector<at::Tensor*> outputs;
    find_outputs(result.emplace(function()), outputs);
    return outputs;
  });
  return std::move(result).value();  // NOLINT(bugprone-unchecked-optional-access)
}

}  // namespace ddplaunch::detail
