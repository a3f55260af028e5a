#include "worker/optim/piece_step.h"

#include <ATen/ATen.h>

#include <unordered_set>
#include <utility>

#include "worker/comm/pieces.h"

namespace ddplaunch {
namespace {

// Outside of shared memory, two bundles of this size are on their way at a time, as copies.
constexpr std::size_t kGatherBundleBytes = std::size_t{32} << 20U;

void require_state_of_a_piece(const torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
                              const Division& division, const StateTensors& state_tensors) {
  const auto state = optimizer.state().find(parameter.unsafeGetTensorImpl());
  if (state == optimizer.state().end()) return;
  for (const at::Tensor& tensor : state_tensors(*state->second)) {
    if (!tensor.defined() || tensor.sizes() == at::IntArrayRef(division.cut.count)) continue;
    throw Error(
        "the optimizer has state for all of {}, which is split among the ranks. Call ctx.replicate "
        "before its first step and before restore(), and load its state from a checkpoint.",
        division.name());
  }
}

}  // namespace

PieceStep::PieceStep(const torch::optim::Optimizer& optimizer, const StateTensors& state_tensors) {
  std::unordered_set<const Division*> seen;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      Division* division = parameter.grad().defined() ? division_of(parameter) : nullptr;
      if (division == nullptr || !seen.insert(division).second) continue;
      division->latest_rate = group.options().get_lr();
      parameter.unsafeGetTensorImpl()->bump_version();  // Neither a gather nor LibTorch's SGD does.
      if (division->is_shard) continue;
      require_state_of_a_piece(optimizer, parameter, *division, state_tensors);
      parameter.mutable_grad() = piece_of_gradient(*division, parameter.grad());
      const at::Tensor whole = parameter.variable_data();
      const at::Tensor row_major = whole.contiguous();
      split_.push_back(
          {parameter, division, whole, row_major, own_piece(division->group, row_major)});
    }
  }
  // Last, as nothing may throw once a parameter has changed.
  for (const Split& split : split_) {
    split.parameter.unsafeGetTensorImpl()->shallow_copy_from(split.piece.getIntrusivePtr());
  }
}

PieceStep::~PieceStep() {
  for (const Split& split : split_) {
    split.parameter.unsafeGetTensorImpl()->shallow_copy_from(split.whole.getIntrusivePtr());
  }
}

void PieceStep::gather() const {
  std::function<void()> finish_previous = [] {};
  for (auto next = split_.begin(); next != split_.end();) {
    std::vector<at::Tensor> pieces;
    std::vector<at::Tensor> wholes;
    std::vector<std::int64_t> sizes;
    for (std::size_t bytes = 0; next != split_.end() && bytes < kGatherBundleBytes; ++next) {
      pieces.push_back(next->piece);
      wholes.push_back(next->row_major);
      sizes.push_back(next->whole.numel());
      bytes += next->whole.nbytes();
    }
    const Gathering gathering =
        start_all_gather(split_[0].division->group, "an optimizer's all_gather", pieces, sizes);
    std::exchange(finish_previous, [gathering, wholes] { gathering(wholes); })();
  }
  finish_previous();
  for (const Split& split : split_) {
    if (!split.row_major.is_same(split.whole)) split.whole.copy_(split.row_major);
  }
}

}  // namespace ddplaunch
