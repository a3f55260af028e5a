#pragma once

#include <functional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "worker/compat/operator_modes.h"
#include "worker/compat/tensors.h"

namespace ddplaunch {

// Records what a function takes from outside: the tensors that it reads, the buffers that it
// changes and the generators that it draws from. A second run can then start from the same state.
class ForwardRecord final : private OperatorObserver {
 public:
  void record(const std::function<void()>& function);
  // Puts the state back for `function`, and afterwards restores the present state. Throws Error if
  // the function cannot get the same values again.
  void replay(const std::function<void()>& function);

  // Whether the function changes this tensor's memory, which existed before it.
  bool changes(const at::Tensor& tensor) const;

 private:
  struct Read {
    WeakTensor tensor;
    std::int64_t version;
  };
  struct Outside {
    WeakStorage storage;
    std::vector<std::int64_t> shape;
    bool is_changed = false;
  };
  struct Values {
    at::Tensor tensor;
    at::Tensor values;
    std::int64_t version;
  };
  struct GeneratorState {
    at::Generator generator;
    at::Tensor state;
  };

  void before(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) override;
  void after(c10::ArrayRef<c10::IValue> results) override;
  void note_use(const at::Tensor& tensor, bool is_written);
  void check_use(const at::Tensor& tensor) const;
  void note_generator(const at::Generator& generator);
  void note_device(c10::Device device);

  bool is_replaying_ = false;
  std::unordered_set<StorageId> made_;
  std::unordered_set<StorageId> made_in_replay_;
  std::unordered_map<StorageId, Outside> outside_;
  std::unordered_map<TensorId, Read> reads_;
  std::vector<Values> overwritten_;  // In the order of the writes.
  std::vector<c10::Device> devices_;
  std::vector<GeneratorState> generators_;
};

}  // namespace ddplaunch
