#include "worker/checkpoint/state.h"

#include <ddplaunch/warmup_lr.h>

#include <bit>

#include "worker/compat/schedulers.h"
#include "worker/formats/safetensors_file.h"
#include "worker/model/model.h"
#include "worker/parallel/loss_scale.h"
#include "worker/parallel/random_streams.h"

namespace ddplaunch {
namespace {

class ModuleState final : public State {
 public:
  explicit ModuleState(detail::ModuleRef module) : module_(module) {
    for (const NamedTensor& own : tensors_of(module_)) {
      if (!own.is_parameter) first_shapes_[own.name()] = own.tensor.sizes().vec();
    }
  }

  void collect(const std::string& name, Entries& entries) const override {
    for (const NamedTensor& own : tensors_of(module_)) {
      entries.push_back({name + '/' + own.name(),
                         own.tensor,
                         own.tensor,
                         {},
                         is_resized(own),
                         own.is_parameter ? own.tensor : at::Tensor()});
    }
  }

  void plan(const std::string& name, LoadPlan& load_plan) const override {
    for (const NamedTensor& own : tensors_of(module_)) {
      const std::string key = name + '/' + own.name();
      if (load_plan.expect_if_frozen(key, own.tensor.scalar_type(), own.tensor)) continue;
      load_plan.fill_or_resize(key, own.tensor, is_resized(own));
    }
  }

 private:
  bool is_resized(const NamedTensor& own) const {
    const auto first = first_shapes_.find(own.name());
    return first != first_shapes_.end() && first->second != own.tensor.sizes();
  }

  detail::ModuleRef module_;
  std::unordered_map<std::string, std::vector<std::int64_t>> first_shapes_;  // Of the buffers.
};

// Follows the trainer's variable, which may be assigned a new tensor at every step.
class TensorState final : public State {
 public:
  explicit TensorState(const at::Tensor* tensor) : tensor_(tensor) {
    if (!why_unsavable(*tensor)) first_shape_ = tensor->sizes().vec();
  }

  void collect(const std::string& name, Entries& entries) const override {
    entries.push_back({.key = name, .tensor = *tensor_, .is_resized = is_resized()});
  }

  void plan(const std::string& name, LoadPlan& load_plan) const override {
    load_plan.fill_or_resize(name, *tensor_, is_resized());
  }

 private:
  bool is_resized() const { return !why_unsavable(*tensor_) && first_shape_ != tensor_->sizes(); }

  const at::Tensor* tensor_;
  std::vector<std::int64_t> first_shape_;
};

class AveragesState final : public State {
 public:
  AveragesState(detail::Averages& averages, ParameterRegistry& registry)
      : averages_(averages), registry_(registry) {}

  void collect(const std::string& name, Entries& entries) const override {
    if (averages_.is_applied) throw Error("cannot save '{}': {}", name, kIsApplied);
    for (const auto& one : averages_.all) {
      entries.push_back({.key = name + '/' + one.name,
                         .tensor = one.average,
                         .layout = registry_.layout_of(one.parameter),
                         .parameter = one.parameter});
    }
  }

  void plan(const std::string& name, LoadPlan& load_plan) const override {
    if (averages_.is_applied) load_plan.add_problem(fmt::format("'{}': {}", name, kIsApplied));
    for (const auto& one : averages_.all) {
      const std::string key = name + '/' + one.name;
      if (load_plan.expect_if_frozen(key, one.average.scalar_type(), one.parameter)) {
        load_plan.then([one] { one.average.copy_(one.parameter.detach()); });
        continue;
      }
      load_plan.fill(key, one.average, registry_.layout_of(one.parameter),
                     [average = one.average] { return average; });
    }
  }

 private:
  static constexpr const char* kIsApplied =
      "the average is applied, so the module lacks its own weights. End that scope first.";

  detail::Averages& averages_;
  ParameterRegistry& registry_;
};

// Several numbers under one name.
class FieldsState final : public State {
 public:
  template <class Number>
  void add(const char* field, Number& number) {
    using Stored = std::conditional_t<std::integral<Number>, std::int64_t, double>;
    fields_.emplace_back(field, state_of(detail::Trackable::through<Stored>(number)));
  }

  template <class Get, class Set>
  void add(const char* field, Get get, Set set) {
    fields_.emplace_back(field, state_of(detail::Accessors<decltype(get())>{get, set}));
  }

  void add_state(const char* field, StatePtr state) {
    fields_.emplace_back(field, std::move(state));
  }

  void collect(const std::string& name, Entries& entries) const override {
    for (const auto& [field, state] : fields_) state->collect(name + '/' + field, entries);
  }

  void plan(const std::string& name, LoadPlan& load_plan) const override {
    for (const auto& [field, state] : fields_) state->plan(name + '/' + field, load_plan);
  }

 private:
  std::vector<std::pair<const char*, StatePtr>> fields_;
};

template <class Number>
class NumberState final : public State {
 public:
  explicit NumberState(detail::Accessors<Number> number) : number_(std::move(number)) {}

  void collect(const std::string& name, Entries& entries) const override {
    entries.push_back({name, tensor_of_number(number_.get())});
  }

  void plan(const std::string& name, LoadPlan& load_plan) const override {
    if (const auto stored = load_plan.number<Number>(name)) {
      load_plan.then([this, value = *stored] { number_.set(value); });
    }
  }

 private:
  detail::Accessors<Number> number_;
};

class BytesState final : public State {
 public:
  explicit BytesState(detail::Accessors<std::string> bytes) : bytes_(std::move(bytes)) {}

  void collect(const std::string& name, Entries& entries) const override {
    entries.push_back({name, tensor_of_bytes(bytes_.get())});
  }

  void plan(const std::string& name, LoadPlan& load_plan) const override {
    if (const auto* stored = load_plan.bytes(name)) {
      load_plan.then([this, stored] { bytes_.set(bytes_in(*stored)); });
    }
  }

 private:
  detail::Accessors<std::string> bytes_;
};

constexpr const char* kSeedKey = "ddplaunch/seed";
constexpr const char* kSharedGeneratorKey = "ddplaunch/shared_generator";

std::string key_of_generator(std::size_t index) {
  return fmt::format("ddplaunch/generators/{}", index);
}

at::Tensor generator_state(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

// A new rank has no stored state, and the state of another kind of device does not fit.
void plan_generator(const at::Generator& generator, const std::string& key, LoadPlan& load_plan) {
  const StoredTensor* stored = load_plan.has(key) ? load_plan.bytes(key) : nullptr;
  if (stored == nullptr || generator_state(generator).sizes() != stored->shape) return;
  load_plan.then([handle = generator, stored]() mutable {
    const std::scoped_lock lock(handle.mutex());
    handle.set_state(stored->read());
  });
}

}  // namespace

// There is a rate for each group, and the trainer may have added groups.
class detail::PeakRatesState final : public State {
 public:
  explicit PeakRatesState(WarmupLR& scheduler) : rates_(scheduler.peak_rates_) {}

  void collect(const std::string& name, Entries& entries) const override {
    for (std::size_t group = 0; group < rates_.size(); ++group) {
      entries.push_back({fmt::format("{}/{}", name, group), tensor_of_number(rates_[group])});
    }
  }

  void plan(const std::string& name, LoadPlan& load_plan) const override {
    std::vector<double> stored(std::max<std::size_t>(1, load_plan.keys_of(name).size()));
    for (std::size_t group = 0; group < stored.size(); ++group) {
      stored[group] = load_plan.number<double>(fmt::format("{}/{}", name, group)).value_or(0);
    }
    load_plan.then([this, stored] { rates_ = stored; });
  }

 private:
  std::vector<double>& rates_;
};

StatePtr state_of(detail::ModuleRef module) { return std::make_unique<ModuleState>(module); }
StatePtr state_of(at::Tensor* tensor) { return std::make_unique<TensorState>(tensor); }
StatePtr state_of(detail::LossScale* scaler) {
  auto state = std::make_unique<FieldsState>();
  state->add(
      "scale", [scaler] { return scaler->read().scale; },
      [scaler](double scale) { scaler->write({scale, scaler->read().steps_at_scale}); });
  state->add(
      "steps_at_scale", [scaler] { return scaler->read().steps_at_scale; },
      [scaler](std::int64_t steps) { scaler->write({scaler->read().scale, steps}); });
  return state;
}

StatePtr state_of(torch::optim::LRScheduler* scheduler) {
  auto state = std::make_unique<FieldsState>();
  state->add("step_count", step_count_of(*scheduler));
  if (auto* warmup = dynamic_cast<WarmupLR*>(scheduler)) {
    state->add_state("peak_lr", std::make_unique<detail::PeakRatesState>(*warmup));
  }
  return state;
}

StatePtr state_of(PlateauScheduler* scheduler) {
  const PlateauState within = state_within(*scheduler);
  auto state = std::make_unique<FieldsState>();
  state->add("best", within.best);
  state->add("num_bad_epochs", within.bad_epochs);
  state->add("cooldown_counter", within.cooldown_left);
  state->add("last_epoch", within.last_epoch);
  return state;
}

StatePtr state_of(detail::Averages& averages, ParameterRegistry& registry) {
  return std::make_unique<AveragesState>(averages, registry);
}

StatePtr state_of(detail::Accessors<std::int64_t> number) {
  return std::make_unique<NumberState<std::int64_t>>(std::move(number));
}

StatePtr state_of(detail::Accessors<double> number) {
  return std::make_unique<NumberState<double>>(std::move(number));
}

StatePtr state_of(detail::Accessors<std::string> bytes) {
  return std::make_unique<BytesState>(std::move(bytes));
}

at::Tensor tensor_of_bytes(std::string_view bytes) {
  at::Tensor tensor = at::empty({std::ssize(bytes)}, at::kByte);
  bytes.copy(static_cast<char*>(tensor.mutable_data_ptr()), bytes.size());
  return tensor;
}

std::string bytes_in(const StoredTensor& stored) {
  std::string bytes(static_cast<std::size_t>(stored.shape.at(0)), '\0');
  stored.fill(at::from_blob(bytes.data(), stored.shape, at::kByte));
  return bytes;
}

void collect_random_state(const RandomStreams& random, Entries& shared, Entries& own) {
  shared.push_back({kSeedKey, tensor_of_number(std::bit_cast<std::int64_t>(random.last_seed()))});
  shared.push_back({kSharedGeneratorKey, generator_state(random.shared_generator())});
  // On another mesh, ranks with different samples would otherwise get the same states.
  if (!random.leads_tensor_group()) return;
  std::size_t index = 0;
  for (const at::Generator& generator : random.own_generators()) {
    own.push_back({key_of_generator(index++), generator_state(generator)});
  }
}

void plan_random_state(RandomStreams& random, std::int64_t step, LoadPlan& load_plan) {
  const auto seed = load_plan.number<std::int64_t>(kSeedKey).value_or(0);
  load_plan.then(
      [&random, seed, step] { random.resume(std::bit_cast<std::uint64_t>(seed), step); });
  plan_generator(random.shared_generator(), kSharedGeneratorKey, load_plan);
  std::size_t index = 0;
  for (const at::Generator& generator : random.own_generators()) {
    plan_generator(generator, key_of_generator(index++), load_plan);
  }
}

}  // namespace ddplaunch
