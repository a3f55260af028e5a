#pragma once

#include <ATen/ATen.h>
#include <ddplaunch/detail/trackable.h>

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "worker/checkpoint/restoration.h"

// How each kind of thing that can be tracked becomes named tensors, and comes back from them.
namespace ddplaunch {

class ResumableStream;

struct Entry {
  std::string key;
  at::Tensor tensor;
  // The parameter or buffer that it is, or belongs to. It is as equal across ranks as that is.
  at::Tensor owner{};
  // Set if the tensor is only this rank's piece.
  const Division* piece_of = shard_division_of(tensor);
};
using Entries = std::vector<Entry>;

class State {
 public:
  virtual ~State() = default;

  // Every key is `name`, or starts with it and a slash. Throws Error if it cannot be saved.
  virtual void collect(const std::string& name, Entries& entries) const = 0;
  virtual void plan(const std::string& name, Restoration& restoration) const = 0;
};

using StatePtr = std::unique_ptr<State>;
// The keys of the tensors that an optimizer may be stepping.
using ParameterKeys = std::function<std::unordered_map<const c10::TensorImpl*, std::string>()>;

StatePtr state_of(detail::ModuleRef module);
StatePtr state_of(at::Tensor* tensor);
StatePtr state_of(detail::Accessors<std::int64_t> number);
StatePtr state_of(detail::Accessors<double> number);
StatePtr state_of(detail::Accessors<std::string> bytes);
StatePtr state_of(detail::ScalerState* scaler);
StatePtr state_of(ResumableStream& loader);
// Throws Error for a class that it does not know.
StatePtr state_of(torch::optim::Optimizer& optimizer, ParameterKeys keys);

at::Tensor tensor_of_bytes(std::string_view bytes);
std::string bytes_in(const StoredTensor& stored);

template <class Number>
at::Tensor tensor_of_number(Number number) {
  return at::from_blob(&number, {}, c10::CppTypeToScalarType<Number>::value).clone();
}

}  // namespace ddplaunch
