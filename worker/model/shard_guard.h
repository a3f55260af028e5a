#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <utility>

#include "worker/compat/tensors.h"

namespace ddplaunch {

// Guards a tensor that the trainer could mistake for a full one. An operator that would give a
// partial or wrong result on a guarded tensor throws an Error with the tensor's name.
struct ShardGuard final : c10::BackendMeta {
  enum class Kind : std::uint8_t {
    kZeroGradient,  // A shard of a full parameter's gradient. Allows only changes by scalars.
    kFsdpGradient,  // The gradient of a shard or a partition. Allows all pointwise operators.
    kFreedWeight,   // An FSDP weight between its uses. It has no values, and allows nothing.
  };

  ShardGuard(Kind its_kind, std::string its_name) : kind(its_kind), name(std::move(its_name)) {}

  Kind kind;
  std::string name;
  mutable std::atomic<std::int64_t> uses = 0;  // Counts the operators that were allowed.
};

// Another tensor over the same memory.
at::Tensor with_guard(const at::Tensor& tensor, const c10::intrusive_ptr<ShardGuard>& guard);
at::Tensor without_guard(const at::Tensor& tensor);
// Null for an ordinary tensor.
const ShardGuard* guard_of(const at::Tensor& tensor);

// While this lives, the calling thread may use any operator on guarded tensors.
class BypassShardGuards : SkipDispatchKeys {
 public:
  BypassShardGuards();
};

}  // namespace ddplaunch
