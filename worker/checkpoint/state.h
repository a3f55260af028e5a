#pragma once

#include <ATen/ATen.h>
#include <ddplaunch/detail/trackable.h>

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "worker/checkpoint/load_plan.h"

// Converts each kind of tracked item to named tensors, and back.
namespace ddplaunch {

class LoaderPipeline;
class RandomStreams;

struct Entry {
  std::string key;
  at::Tensor tensor;
  // The parameter or buffer that this tensor belongs to. If that is equal on all ranks, so is this.
  at::Tensor owner{};
  Layout layout{};
  bool is_resized = false;  // Since it was tracked.
  // Set if the tensor is a module's parameter, or the average of one.
  at::Tensor parameter{};
};
using Entries = std::vector<Entry>;

class State {
 public:
  virtual ~State() = default;

  // Every key is `name`, or starts with it and a slash. Throws Error if it cannot be saved.
  virtual void collect(const std::string& name, Entries& entries) const = 0;
  virtual void plan(const std::string& name, LoadPlan& load_plan) const = 0;
};

using StatePtr = std::unique_ptr<State>;
// The tensors that an optimizer may be stepping.
using ParameterKeys = std::function<std::unordered_map<TensorId, Entry>()>;

StatePtr state_of(detail::ModuleRef module);
StatePtr state_of(at::Tensor* tensor);
StatePtr state_of(detail::Accessors<std::int64_t> number);
StatePtr state_of(detail::Accessors<double> number);
StatePtr state_of(detail::Accessors<std::string> bytes);
StatePtr state_of(detail::LossScale* scaler);
StatePtr state_of(torch::optim::LRScheduler* scheduler);
StatePtr state_of(torch::optim::ReduceLROnPlateauScheduler* scheduler);
StatePtr state_of(detail::Averages& averages, ParameterRegistry& registry);
StatePtr state_of(LoaderPipeline& loader);
// Throws Error for an unknown class of optimizer.
StatePtr state_of(torch::optim::Optimizer& optimizer, ParameterKeys keys,
                  ParameterRegistry& registry);

// The random generators, which every checkpoint holds.
void collect_random_state(const RandomStreams& random, Entries& shared, Entries& own);
void plan_random_state(RandomStreams& random, std::int64_t step, LoadPlan& load_plan);

at::Tensor tensor_of_bytes(std::string_view bytes);
std::string bytes_in(const StoredTensor& stored);

template <class Number>
at::Tensor tensor_of_number(Number number) {
  return at::from_blob(&number, {}, c10::CppTypeToScalarType<Number>::value).clone();
}

}  // namespace ddplaunch
