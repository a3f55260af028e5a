#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

// Scopes that see or change the operators that one thread calls, as Python's dispatch modes do.
// They use the two dispatch keys that LibTorch reserves for its own tests.
namespace ddplaunch {

class OperatorObserver {
 public:
  virtual ~OperatorObserver() = default;

  // These see the operators that the thread calls itself, and not those inside other operators.
  virtual void before(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) = 0;
  virtual void after(c10::ArrayRef<c10::IValue> results) = 0;
};

class ObserveOperators {
 public:
  // Null hides the operators from the observer of an outer scope.
  explicit ObserveOperators(OperatorObserver* observer);
  ObserveOperators(const ObserveOperators&) = delete;
  ObserveOperators& operator=(const ObserveOperators&) = delete;
  ~ObserveOperators();

 private:
  OperatorObserver* outer_;
  c10::impl::IncludeDispatchKeyGuard key_;
};

// Runs code that reads and writes memory by itself. An observer sees it as one operator.
std::vector<at::Tensor> as_one_operator(const std::string& name,
                                        const std::vector<at::Tensor>& inputs,
                                        const std::vector<at::Tensor>& written,
                                        const std::function<std::vector<at::Tensor>()>& code);

// Operators skip autograd and autocast, as they do inside another operator.
class PlainKernels {
  c10::impl::ExcludeDispatchKeyGuard skipped_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                              c10::autocast_dispatch_keyset};
};

// Random operators that get no generator draw from new ones with this seed, and not from the
// default generators, which all threads share.
class OwnGenerators {
 public:
  // Call it before starting a thread that will make this scope.
  static void install();

  explicit OwnGenerators(std::uint64_t seed);
  OwnGenerators(const OwnGenerators&) = delete;
  OwnGenerators& operator=(const OwnGenerators&) = delete;
  ~OwnGenerators();

  const at::Generator& generator_for(c10::Device device);

 private:
  std::uint64_t seed_;
  std::vector<at::Generator> generators_;
  OwnGenerators* outer_;
  c10::impl::IncludeDispatchKeyGuard key_;
};

// BatchNorm's operators do not declare that they write their statistics.
inline bool is_written(const c10::Argument& argument) {
  return (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
         argument.name() == "running_mean" || argument.name() == "running_var";
}

// from_blob() and indexing with a number make tensors without any operator. To an observer, they
// look like tensors from outside.
inline bool may_be_made_unseen(const at::Tensor& tensor) {
  return !tensor.storage().resizable() || (tensor.dim() == 0 && tensor.is_cpu());
}

// The tensors that an operator's argument or result holds.
std::vector<at::Tensor> tensors_among(c10::ArrayRef<c10::IValue> values);

}  // namespace ddplaunch
