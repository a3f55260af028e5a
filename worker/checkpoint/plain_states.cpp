// Modules, tensors, loss scalers, numbers and bytes.

#include "worker/checkpoint/state.h"
#include "worker/graph/model.h"

namespace ddplaunch {
namespace {

class ModuleState final : public State {
 public:
  explicit ModuleState(detail::ModuleRef module) : module_(module) {}

  void collect(const std::string& name, Entries& entries) const override {
    for (const ModuleTensor& own : tensors_of(module_)) {
      entries.push_back({name + '/' + own.names[0], own.tensor, own.tensor});
    }
  }

  void plan(const std::string& name, Restoration& restoration) const override {
    for (const ModuleTensor& own : tensors_of(module_)) {
      restoration.fill(name + '/' + own.names[0], own.tensor);
    }
  }

 private:
  detail::ModuleRef module_;
};

// It follows the variable, which the trainer may assign a new tensor to at every step.
class TensorState final : public State {
 public:
  explicit TensorState(const at::Tensor* tensor) : tensor_(tensor) {}

  void collect(const std::string& name, Entries& entries) const override {
    entries.push_back({name, *tensor_});
  }

  void plan(const std::string& name, Restoration& restoration) const override {
    restoration.fill(name, *tensor_);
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

  void plan(const std::string& name, Restoration& restoration) const override {
    const detail::ScalerState stored{
        .scale = restoration.number<double>(name + "/scale").value_or(0),
        .steps_at_scale = restoration.number<std::int64_t>(name + "/steps_at_scale").value_or(0)};
    restoration.then([this, stored] { scaler_ = stored; });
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

  void plan(const std::string& name, Restoration& restoration) const override {
    if (const auto stored = restoration.number<Number>(name)) {
      restoration.then([this, value = *stored] { number_.set(value); });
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

  void plan(const std::string& name, Restoration& restoration) const override {
    if (const auto* stored = restoration.bytes(name)) {
      restoration.then([this, stored] { bytes_.set(bytes_in(*stored)); });
    }
  }

 private:
  detail::Accessors<std::string> bytes_;
};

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

}  // namespace ddplaunch
