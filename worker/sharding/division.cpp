#include "worker/sharding/division.h"

#include <ATen/ATen.h>

#include <mutex>
#include <unordered_map>

#include "worker/comm/pieces.h"

namespace ddplaunch {
namespace {

struct Divisions {
  struct Item {
    // It keeps the address from being given to another tensor.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> parameter;
    Division division;
  };

  std::mutex mutex;
  std::unordered_map<const c10::TensorImpl*, Item> items;
};

Divisions& divisions() {
  static auto* const only = new Divisions;
  return *only;
}

}  // namespace

Division& divide(const at::Tensor& parameter, const Group& group, bool is_shard,
                 at::IntArrayRef shape, const std::string& name) {
  const auto kind = is_shard ? Mark::Kind::kGradientOfPiece : Mark::Kind::kPieceOfGradient;
  Divisions::Item item{
      .parameter = decltype(item.parameter)(parameter.getIntrusivePtr()),
      .division = {.group = group,
                   .is_shard = is_shard,
                   .shape = shape.vec(),
                   .cut = Cut(c10::multiply_integers(shape), group.rank(), group.size()),
                   .gradient_mark = c10::make_intrusive<Mark>(kind, name)}};
  const std::scoped_lock lock(divisions().mutex);
  return divisions()
      .items.emplace(parameter.unsafeGetTensorImpl(), std::move(item))
      .first->second.division;
}

Division* division_of(const at::Tensor& parameter) {
  const std::scoped_lock lock(divisions().mutex);
  const auto found = divisions().items.find(parameter.unsafeGetTensorImpl());
  return found == divisions().items.end() ? nullptr : &found->second.division;
}

const Division* shard_division_of(const at::Tensor& parameter) {
  const Division* division = division_of(parameter);
  return division != nullptr && division->is_shard ? division : nullptr;
}

at::Tensor piece_of_gradient(const Division& division, const at::Tensor& gradient) {
  if (mark_of(gradient) != nullptr) return gradient;
  return with_mark(division.is_shard ? gradient : own_piece(division.group, gradient.to_dense()),
                   division.gradient_mark);
}

}  // namespace ddplaunch
