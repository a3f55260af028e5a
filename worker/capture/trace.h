#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "worker/compat/operator_modes.h"
#include "worker/compat/tensors.h"

namespace ddplaunch {

// All that a graph would freeze of one run of a function: its operators, their numbers, and the
// tensors that they take from outside. It throws Error for an operator that no graph can hold.
class Trace final : public OperatorObserver {
 public:
  explicit Trace(c10::Device device) : device_(device) {}

  void before(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) override;
  void after(c10::ArrayRef<c10::IValue> results) override;

  // Adds a call that is no operator.
  void add(std::string call) { calls_.push_back({std::move(call)}); }
  // The tensor belongs to this run, and another run may have another.
  void add_own(const at::Tensor& tensor);

  // A sentence about the first difference, if there is one.
  std::optional<std::string> difference_from(const Trace& earlier) const;
  bool outside_tensors_live() const;
  const std::vector<at::Tensor>& written_outside() const { return written_outside_; }
  std::string latest_call() const { return calls_.empty() ? "its start" : calls_.back().text; }

 private:
  struct Call {
    std::string text;
    std::vector<StorageId> outside{};
  };

  std::string describe(const at::Tensor& tensor, bool is_written, Call& call);

  c10::Device device_;
  std::vector<Call> calls_;
  // The weak pointers keep an address from being used again.
  std::unordered_map<StorageId, WeakStorage> own_;
  std::unordered_map<StorageId, WeakStorage> outside_;
  std::vector<at::Tensor> written_outside_;
};

}  // namespace ddplaunch
