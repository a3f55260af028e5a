#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/averaged_weights.h>
#include <ddplaunch/detail/module_ref.h>
#include <ddplaunch/loader.h>
#include <ddplaunch/precision.h>
#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <string>
#include <variant>

namespace ddplaunch::detail {

template <class Value>
struct Accessors {
  std::function<Value()> get;
  std::function<void(const Value&)> set;
};

// A reference to anything that Checkpoints can track. None can be made from a temporary.
struct Trackable {
  template <class Module>
    requires std::constructible_from<ModuleRef, Module&>
  Trackable(Module& module) : target(ModuleRef(module)) {}
  template <class Module>
    requires std::constructible_from<ModuleRef, Module&>
  Trackable(const Module&& module) = delete;
  Trackable(torch::optim::Optimizer& optimizer) : target(&optimizer) {}
  Trackable(torch::optim::LRScheduler& scheduler) : target(&scheduler) {}
  Trackable(torch::optim::ReduceLROnPlateauScheduler& scheduler) : target(&scheduler) {}
  Trackable(AveragedWeights& weights) : target(weights.averages_.get()) {}
  template <class Batch>
  Trackable(Loader<Batch>& loader) : target(loader.stream_.get()) {}
  Trackable(LossScaler& scaler) : target(scaler.state_.get()) {}
  Trackable(at::Tensor& tensor) : target(&tensor) {}
  Trackable(std::string& text) : target(through<std::string>(text)) {}
  template <std::integral Integer>
  Trackable(Integer& number) : target(through<std::int64_t>(number)) {}
  Trackable(float& number) : target(through<double>(number)) {}
  Trackable(double& number) : target(through<double>(number)) {}
  explicit Trackable(Accessors<std::string> callbacks) : target(std::move(callbacks)) {}

  template <class Stored, class Value>
  static Accessors<Stored> through(Value& value) {
    return {[&value] { return static_cast<Stored>(value); },
            [&value](const Stored& stored) { value = static_cast<Value>(stored); }};
  }

  std::variant<ModuleRef, torch::optim::Optimizer*, torch::optim::LRScheduler*,
               torch::optim::ReduceLROnPlateauScheduler*, Averages*, BatchStream*, LossScale*,
               at::Tensor*, Accessors<std::int64_t>, Accessors<double>, Accessors<std::string>>
      target;
};

}  // namespace ddplaunch::detail
