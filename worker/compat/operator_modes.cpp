#include "worker/compat/operator_modes.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <utility>

namespace ddplaunch {
namespace {

constexpr auto kObserverKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
constexpr auto kGeneratorKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

thread_local OperatorObserver* current_observer = nullptr;
thread_local OwnGenerators* current_generators = nullptr;

c10::DispatchKeySet keys_after(c10::DispatchKey key, c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key);
}

// LibTorch's own threads inherit the key, but have no observer.
void observe(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard only_the_outermost(kObserverKey);
  const c10::FunctionSchema& schema = op.schema();
  OperatorObserver* observer = current_observer;
  if (observer != nullptr) {
    observer->before(schema, torch::jit::last(*stack, schema.arguments().size()));
  }
  op.redispatchBoxed(keys_after(kObserverKey, keys), stack);
  if (observer != nullptr) observer->after(torch::jit::last(*stack, schema.returns().size()));
}

// An operator without tensors, such as randn, calls another one that has a tensor, such as normal_.
void supply_generator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack* stack) {
  const std::size_t count = op.schema().arguments().size();
  const auto index =
      static_cast<std::size_t>(op.schema().argumentIndexWithName("generator").value_or(0));
  c10::IValue& generator = torch::jit::peek(*stack, index, count);
  const auto tensors = tensors_among(torch::jit::last(*stack, count));
  const bool has_none = generator.isNone() || !generator.toGenerator().defined();
  if (has_none && current_generators != nullptr && !tensors.empty()) {
    generator = current_generators->generator_for(tensors[0].device());
  }
  op.redispatchBoxed(keys_after(kGeneratorKey, keys), stack);
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&observe>());
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericWrapper, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace

std::vector<at::Tensor> tensors_among(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
      if (item.isTensor() && item.toTensor().defined()) tensors.push_back(item.toTensor());
    }
  }
  return tensors;
}

ObserveOperators::ObserveOperators(OperatorObserver* observer)
    : outer_(std::exchange(current_observer, observer)),
      key_(observer != nullptr ? c10::DispatchKeySet(kObserverKey) : c10::DispatchKeySet()) {}

ObserveOperators::~ObserveOperators() { current_observer = outer_; }

std::vector<at::Tensor> as_one_operator(const std::string& name,
                                        const std::vector<at::Tensor>& inputs,
                                        const std::vector<at::Tensor>& written,
                                        const std::function<std::vector<at::Tensor>()>& code) {
  OperatorObserver* observer = current_observer;
  if (observer == nullptr) return code();
  static const c10::FunctionSchema schema = torch::schema(
      "ddplaunch::compiled(str name, Tensor[] inputs, Tensor(a!)[] written) -> Tensor[]");
  const c10::impl::ExcludeDispatchKeyGuard only_the_outermost(kObserverKey);
  observer->before(schema, {name, inputs, written});
  std::vector<at::Tensor> results = code();
  observer->after({results});
  return results;
}

void OwnGenerators::install() {
  // Never destroyed, as a loader's thread may still run at exit.
  [[maybe_unused]] static const torch::Library* const kernels = [] {
    auto* library =
        new torch::Library(torch::Library::IMPL, "aten", kGeneratorKey, __FILE__, __LINE__);
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = dispatcher.findSchema(name);
      if (!op || !name.name.starts_with("aten::") ||
          !op->schema().argumentIndexWithName("generator")) {
        continue;
      }
      library->impl(toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<&supply_generator>());
    }
    return library;
  }();
}

OwnGenerators::OwnGenerators(std::uint64_t seed)
    : seed_(seed), outer_(std::exchange(current_generators, this)), key_(kGeneratorKey) {
  install();
}

OwnGenerators::~OwnGenerators() { current_generators = outer_; }

const at::Generator& OwnGenerators::generator_for(c10::Device device) {
  const auto found = std::ranges::find(generators_, device, &at::Generator::device);
  if (found != generators_.end()) return *found;
  at::Generator usual = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(usual.mutex());
  generators_.emplace_back(usual.clone()).set_current_seed(seed_);
  return generators_.back();
}

}  // namespace ddplaunch
