#include "worker/checkpoint/state.h"

#include <bit>

#include "worker/data/loader.h"
#include "worker/model/model.h"
#include "worker/parallel/random_streams.h"

namespace ddplaunch {
namespace {

class ModuleState final : public State {
 public:
  explicit ModuleState(detail::ModuleRef module) : module_(module) {}

  void collect(const std::string& name, Entries& entries) const override {
    for (const NamedTensor& own : tensors_of(module_)) {
      entries.push_back({name + '/' + own.names[0], own.tensor, own.tensor});
    }
  }

  void plan(const std::string& name, LoadPlan& load_plan) const override {
    for (const NamedTensor& own : tensors_of(module_)) {
      load_plan.fill(name + '/' + own.names[0], own.tensor);
    }
  }

 private:
  detail::ModuleRef module_;
};

// Follows the trainer's variable, which may be assigned a new tensor at every step.
class TensorState final : public State {
 public:
  explicit TensorState(const at::Tensor* tensor) : tensor_(tensor) {}

  void collect(const std::string& name, Entries& entries) const override {
    entries.push_back({name, *tensor_});
  }

  void plan(const std::string& name, LoadPlan& load_plan) const override {
    load_plan.fill(name, *tensor_);
  }

 private:
  const at::Tensor* tensor_;
};

class LossScalerState final : public State {
 public:
  explicit LossScalerState(detail::ScalerState& scaler) : scaler_(scaler) {}

  void collect(const std::string& name, Entries& entries) const override {
    entries.push_back({name + "/scale", tensor_of_number(scaler_.scale)});
    entries.push_back({name + "/steps_at_scale", tensor_of_number(scaler_.steps_at_scale)});
  }

  void plan(const std::string& name, LoadPlan& load_plan) const override {
    const detail::ScalerState stored{
        .scale = load_plan.number<double>(name + "/scale").value_or(0),
        .steps_at_scale = load_plan.number<std::int64_t>(name + "/steps_at_scale").value_or(0)};
    load_plan.then([this, stored] { scaler_ = stored; });
  }

 private:
  detail::ScalerState& scaler_;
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

class LoaderState final : public State {
 public:
  explicit LoaderState(LoaderPipeline& loader) : loader_(loader) {}

  void collect(const std::string& name, Entries& entries) const override {
    const auto add = [&](const char* field, std::int64_t value) {
      entries.push_back({name + field, tensor_of_number(value)});
    };
    const LoaderPosition position = loader_.position();
    add("/epoch", position.epoch);
    add("/passes_done", position.passes_done);
    add("/samples_done", position.samples_done);
    add("/samples", static_cast<std::int64_t>(loader_.batching().samples));
    if (const auto seed = loader_.batching().shuffle_seed) {
      add("/shuffle_seed", std::bit_cast<std::int64_t>(*seed));
    }
  }

  void plan(const std::string& name, LoadPlan& load_plan) const override {
    const auto read = [&](const char* field) {
      return load_plan.number<std::int64_t>(name + field).value_or(0);
    };
    const LoaderPosition position{.epoch = read("/epoch"),
                                  .passes_done = read("/passes_done"),
                                  .samples_done = read("/samples_done")};
    const auto samples = static_cast<std::size_t>(read("/samples"));
    std::optional<std::uint64_t> seed;
    if (load_plan.has(name + "/shuffle_seed")) {
      seed = std::bit_cast<std::uint64_t>(read("/shuffle_seed"));
    }

    // The data may change between epochs. Within an epoch, a change would repeat and skip samples.
    const Batching& now = loader_.batching();
    const bool is_alike =
        samples == now.samples && seed.has_value() == now.shuffle_seed.has_value();
    if (position.samples_done > 0 && !is_alike) {
      load_plan.add_problem(fmt::format(
          "'{}' is amid an epoch of {} {}samples in the checkpoint, and has {} {}samples here",
          name, samples, seed ? "shuffled " : "", now.samples,
          now.shuffle_seed ? "shuffled " : ""));
    }
    // The stored seed is used, because the trainer's seed may come from the clock.
    load_plan.then([this, position, seed = seed && now.shuffle_seed ? seed : now.shuffle_seed] {
      loader_.resume_at(position, seed);
    });
  }

 private:
  LoaderPipeline& loader_;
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

StatePtr state_of(detail::ModuleRef module) { return std::make_unique<ModuleState>(module); }
StatePtr state_of(at::Tensor* tensor) { return std::make_unique<TensorState>(tensor); }
StatePtr state_of(detail::ScalerState* scaler) {
  return std::make_unique<LossScalerState>(*scaler);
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

StatePtr state_of(LoaderPipeline& loader) { return std::make_unique<LoaderState>(loader); }

void collect_random_state(const RandomStreams& random, Entries& shared, Entries& own) {
  shared.push_back({kSeedKey, tensor_of_number(std::bit_cast<std::int64_t>(random.last_seed()))});
  shared.push_back({kSharedGeneratorKey, generator_state(random.shared_generator())});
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
