#include "worker/autograd/forward_record.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "common/error.h"

namespace ddplaunch {
namespace {

constexpr const char* kCaptureAdvice =
    "Capture local variables by value, and pass the tensors that change as arguments.";

}  // namespace

void ForwardRecord::record(const std::function<void()>& function) {
  note_device(c10::kCPU);
  const ObserveOperators observing(this);
  function();
}

void ForwardRecord::replay(const std::function<void()>& function) {
  for (const auto& [id, outside] : outside_) {
    if (!outside.storage.expired()) continue;
    throw Error(
        "a function of ddplaunch::recompute has read a tensor of shape {} that no longer exists, "
        "so backward cannot run it again. {}",
        outside.shape, kCaptureAdvice);
  }
  std::vector<Values> present;
  std::vector<GeneratorState> present_generators;
  const auto at_exit = c10::make_scope_exit([&] {
    for (const auto& [tensor, values, version] : present) tensor.variable_data().copy_(values);
    for (const auto& [tensor, values, version] : present) set_version(tensor, version);
    for (const auto& [generator, state] : present_generators) exchange_state(generator, state);
  });
  for (const Values& old : overwritten_) {
    present.push_back({old.tensor, old.tensor.clone(), version_of(old.tensor)});
  }
  for (const Values& old : overwritten_ | std::views::reverse) {
    old.tensor.variable_data().copy_(old.values);
  }
  for (const auto& [generator, state] : generators_) {
    present_generators.push_back({generator, exchange_state(generator, state)});
  }
  is_replaying_ = true;
  made_in_replay_.clear();
  const ObserveOperators observing(this);
  function();
}

bool ForwardRecord::changes(const at::Tensor& tensor) const {
  if (!tensor.defined() || !tensor.has_storage()) return false;
  const auto found = outside_.find(storage_id_of(tensor));
  return found != outside_.end() && found->second.is_changed;
}

void ForwardRecord::before(const c10::FunctionSchema& schema,
                           c10::ArrayRef<c10::IValue> arguments) {
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    const c10::IValue& argument = arguments[index];
    if (!is_replaying_ && argument.isGenerator()) note_generator(argument.toGenerator());
    if (!is_replaying_ && argument.isDevice()) note_device(argument.toDevice());
    for (const at::Tensor& tensor : tensors_among(argument)) {
      if (!tensor.has_storage() || tensor.is_inference()) continue;
      is_replaying_ ? check_use(tensor) : note_use(tensor, is_written(schema.arguments()[index]));
    }
  }
}

void ForwardRecord::after(c10::ArrayRef<c10::IValue> results) {
  for (const at::Tensor& tensor : tensors_among(results)) {
    if (!tensor.has_storage() || outside_.contains(storage_id_of(tensor))) continue;
    (is_replaying_ ? made_in_replay_ : made_).insert(storage_id_of(tensor));
  }
}

void ForwardRecord::note_use(const at::Tensor& tensor, bool is_written) {
  note_device(tensor.device());
  if (made_.contains(storage_id_of(tensor)) || (may_be_made_unseen(tensor) && !is_written)) return;
  Outside& outside = outside_
                         .try_emplace(storage_id_of(tensor), tensor.storage().getWeakStorageImpl(),
                                      tensor.sizes().vec())
                         .first->second;
  reads_.try_emplace(id_of(tensor), weak(tensor), version_of(tensor));
  if (!is_written) return;
  outside.is_changed = true;
  const at::Tensor without_graph = tensor.tensor_data();
  overwritten_.push_back({without_graph, without_graph.clone(), 0});
}

void ForwardRecord::check_use(const at::Tensor& tensor) const {
  const StorageId storage = storage_id_of(tensor);
  if (made_in_replay_.contains(storage) || changes(tensor)) return;
  if (const auto read = reads_.find(id_of(tensor));
      read != reads_.end() && read->second.version != version_of(tensor)) {
    throw Error(
        "a tensor of shape {} that a function of ddplaunch::recompute reads was changed in place "
        "before backward, so the gradient would be wrong. Change it, or take the optimizer's step, "
        "after backward.",
        tensor.sizes().vec());
  }
  // What the first run has made may be a cache, which the second run then only reads.
  if (outside_.contains(storage) || made_.contains(storage) || may_be_made_unseen(tensor)) return;
  throw Error(
      "in backward, a function of ddplaunch::recompute reads a tensor of shape {} that it did not "
      "read in forward. {}",
      tensor.sizes().vec(), kCaptureAdvice);
}

// Setting the state also makes cuDNN seed its RNNs' dropout again, as it will in the replay.
void ForwardRecord::note_generator(const at::Generator& generator) {
  if (!generator.defined() ||
      std::ranges::count(generators_, generator, &GeneratorState::generator) > 0) {
    return;
  }
  generators_.push_back({generator, exchange_state(generator, {})});
}

void ForwardRecord::note_device(c10::Device device) {
  if (device.is_meta() || std::ranges::count(devices_, device) > 0) return;
  devices_.push_back(device);
  note_generator(at::globalContext().defaultGenerator(device));
}

}  // namespace ddplaunch
