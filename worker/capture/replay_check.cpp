#include "worker/capture/replay_check.h"

#include <ATen/ATen.h>

#include <cmath>

#include "worker/compat/tensors.h"

namespace ddplaunch {
namespace {

// Kernels that add in any order round differently each time, and Adam magnifies that.
constexpr double kToleranceOfAChange = 0.05;

NamedState copy_to_host(const NamedState& state) {
  NamedState copies;
  for (const auto& [name, tensors] : state) {
    for (const at::Tensor& tensor : tensors) copies[name].push_back(tensor.detach().cpu());
  }
  return copies;
}

void write_back(const NamedState& copies, const NamedState& state) {
  for (const auto& [name, tensors] : copies) {
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      overwrite(state.at(name)[index].variable_data(), tensors[index]);
    }
  }
}

// NaN equals NaN here, and infinity equals infinity.
double squared_distance(const at::Tensor& one, const at::Tensor& other) {
  const auto comparable = [](const at::Tensor& tensor) {
    const at::Tensor on_host = tensor.detach().cpu();
    return (on_host.is_complex() ? at::view_as_real(on_host) : on_host)
        .to(at::kDouble)
        .nan_to_num(1e30, 2e30, -2e30);
  };
  return (comparable(one) - comparable(other)).square().sum().item<double>();
}

bool is_small(double squared_error, double squared_change) {
  return std::sqrt(squared_error) <= kToleranceOfAChange * std::sqrt(squared_change);
}

}  // namespace

std::optional<std::string> compare_with_eager(const NamedState& state,
                                              const at::Generator& generator,
                                              const std::function<at::Tensor()>& step_eagerly,
                                              const std::function<at::Tensor()>& replay) {
  const NamedState start = copy_to_host(state);
  const at::Tensor first_random_state = exchange_state(generator, {});
  const at::Tensor eager_result = step_eagerly();
  const NamedState eager = copy_to_host(state);
  const at::Tensor eager_random_state = exchange_state(generator, first_random_state);
  write_back(start, state);
  const at::Tensor result = replay();

  std::optional<std::string> different;
  if (result.defined() && !is_small(squared_distance(result, eager_result),
                                    squared_distance(eager_result, at::zeros({})))) {
    different = "the result";
  }
  for (const auto& [name, tensors] : eager) {
    double error = 0;
    double change = 0;
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      error += squared_distance(state.at(name)[index], tensors[index]);
      change += squared_distance(start.at(name)[index], tensors[index]);
    }
    if (!is_small(error, change)) different = name;
  }
  write_back(eager, state);
  if (!exchange_state(generator, eager_random_state).equal(eager_random_state)) {
    different = "the random generator";
  }
  return different;
}

}  // namespace ddplaunch
