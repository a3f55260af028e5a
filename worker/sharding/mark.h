#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <utility>

// A marked tensor is not what the trainer may take it for. Each operator that could then give a
// partial or wrong result throws an Error with the tensor's name.
namespace ddplaunch {

struct Mark final : c10::BackendMeta {
  enum class Kind : std::uint8_t {
    kPieceOfGradient,  // Its parameter is whole, so it allows only changes by scalars.
    kGradientOfPiece,  // It matches its parameter, so it allows all that goes value by value.
    kAbsentWeight,     // It has no values, and allows nothing.
  };

  Mark(Kind its_kind, std::string its_name) : kind(its_kind), name(std::move(its_name)) {}

  Kind kind;
  std::string name;
  mutable std::atomic<std::int64_t> uses = 0;  // By operators that were allowed.
};

// Another tensor over the same memory.
at::Tensor with_mark(const at::Tensor& tensor, const c10::intrusive_ptr<Mark>& mark);
// Null for an ordinary tensor.
const Mark* mark_of(const at::Tensor& tensor);

// While one lives, this thread may use marked tensors as it likes.
class IgnoreMarks : c10::impl::ExcludeDispatchKeyGuard {
 public:
  IgnoreMarks();
};

}  // namespace ddplaunch
