#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace ddplaunch {

using NamedState = std::map<std::string, std::vector<at::Tensor>>;

// Takes one step twice from the same state: eagerly, and by a replay. Each returns the step's
// result, which may be undefined. The state is then that of the eager step. If the two have changed
// some state differently, this returns its name. It holds two copies of the state on the host.
std::optional<std::string> compare_with_eager(const NamedState& state,
                                              const at::Generator& generator,
                                              const std::function<at::Tensor()>& step_eagerly,
                                              const std::function<at::Tensor()>& replay);

}  // namespace ddplaunch
