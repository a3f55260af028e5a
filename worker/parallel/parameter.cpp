#include "worker/parallel/parameter.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <array>
#include <utility>

#include "common/error.h"
#include "worker/parallel/unreduced.h"

namespace ddplaunch {

using torch::autograd::variable_list;

namespace {

// By name, as that is all that a TorchScript module shows. C++ and Python use the same ones.
bool is_weight_of_an_rnn(std::string_view name) {
  name.remove_prefix(name.rfind('.') + 1);
  return std::ranges::any_of(
      std::array{"weight_ih_l", "weight_hh_l", "weight_hr_l", "bias_ih_l", "bias_hh_l"},
      [&](const char* start) { return name.starts_with(start); });
}

}  // namespace

// Sees each gradient just before it is added to .grad(). torch::autograd::grad does not call it.
class Parameter::ArrivalHook final : public torch::autograd::FunctionPreHook {
 public:
  // The node owns the hook and the tensor, so a reference is safe and makes no cycle.
  ArrivalHook(const at::Tensor& tensor, std::shared_ptr<const HookState> state)
      : tensor_(tensor), state_(std::move(state)) {}

  variable_list operator()(const variable_list& gradients) override {
    at::Tensor gradient = gradients[0];
    if (!gradient.defined()) return gradients;
    // A block's own backward delivers its shards' gradients another way.
    if (state_->is_shard) {
      throw Error(
          "the loss uses {} directly, but that is only this rank's piece of a sharded weight. Use "
          "it only through its block's forward; for a penalty on its size, use weight_decay.",
          state_->full_name);
    }
    if (!state_->scale) {
      UnreducedGradients::instance().note(tensor_, state_->full_name, LocalBecause::kPlainBackward);
      return gradients;
    }
    // Only a C++ module can tell us beforehand that its gradients are sparse.
    if (gradient.is_sparse() && !state_->keep_sparse) gradient = gradient.to_dense();
    if (*state_->scale != 1) gradient = gradient * *state_->scale;
    return {gradient};
  }

 private:
  const at::Tensor& tensor_;
  std::shared_ptr<const HookState> state_;
};

Parameter::Parameter(const NamedTensor& named, const std::string& model_name, const Group& group,
                     Split split)
    : tensor_(named.tensor),
      name_(named.name),
      hook_(std::make_shared<HookState>()),
      division_(shard_division_of(tensor_)),
      storage_(tensor_.storage().getWeakStorageImpl()),
      strides_(tensor_.strides().vec()),
      options_(tensor_.options()) {
  hook_->full_name = fmt::format("parameter '{}' of {}", name_, model_name);
  hook_->keep_sparse = named.sparse_gradient;
  hook_->is_shard = division_ != nullptr;
  if (!tensor_.is_leaf()) {
    throw Error(
        "{} is computed from another tensor, so it can get no gradient. Register a leaf: detach() "
        "it first.",
        full_name());
  }
  if (split == Split::kState && !is_shard() && !has_sparse_gradient()) {
    division_ = &divide(tensor_, group, /*is_shard=*/false, tensor_.sizes(), full_name());
  }
  tensor_.mutable_grad().reset();  // Whatever is there is this rank's alone.
  follow();
}

void Parameter::follow() {
  NodePtr current = torch::autograd::impl::grad_accumulator(tensor_);  // Null while frozen.
  const bool has_moved = tensor_.storage().unsafeGetStorageImpl() != storage_._unsafe_get_target();
  // On a GPU, flatten_parameters() and to() move an RNN's weights into one new block for cuDNN.
  // Their values and their autograd nodes stay.
  const bool is_flattened = has_moved && is_weight_of_an_rnn(name_) && !is_shard() &&
                            tensor_.device() == options_.device() &&
                            tensor_.dtype() == options_.dtype();
  if ((has_moved && !is_flattened) || tensor_.strides() != strides_ ||
      (current && accumulator_ && current != accumulator_)) {
    throw Error(
        "{} was replaced after ctx.replicate, by torch::load, to() or set_data(), which cuts it "
        "off from the other ranks. Do that before ctx.replicate, or write into it with copy_().",
        full_name());
  }
  if (is_flattened) storage_ = tensor_.storage().getWeakStorageImpl();
  if (!current || accumulator_) return;
  accumulator_ = std::move(current);
  const at::Tensor& owned = static_cast<torch::autograd::AccumulateGrad&>(*accumulator_).variable;
  accumulator_->add_pre_hook(std::make_unique<ArrivalHook>(owned, hook_));
}

void Parameter::begin_share() {
  if (!holds_share()) set_aside_ = std::exchange(tensor_.mutable_grad(), {});
}

void Parameter::end_share() {
  if (!tensor_.grad().defined()) {  // A custom function may give a parameter no gradient.
    tensor_.mutable_grad() = std::exchange(set_aside_, {});
    return;
  }
  if (is_shard()) tensor_.mutable_grad() = piece_of_gradient(*division_, tensor_.grad());
  share_version_ = tensor_.grad()._version();
  UnreducedGradients::instance().note(tensor_, full_name(), LocalBecause::kAccumulating);
}

bool Parameter::drop_share_if_cleared() {
  if (!holds_share()) return false;
  // The version spares us a look at the values, and a wait for the device, when nobody wrote.
  const at::Tensor& gradient = tensor_.grad();
  const bool untouched = gradient.defined() && gradient._version() == share_version_;
  if (untouched || !is_cleared(gradient)) return false;
  share_version_.reset();
  set_aside_.reset();
  return true;
}

void Parameter::prepare_term(double scale, bool is_main) {
  begin_share();
  share_version_.reset();
  had_reduced_gradient_ = set_aside_.defined();
  UnreducedGradients::instance().forget(tensor_);
  at::Tensor& gradient = tensor_.mutable_grad();
  if (gradient.defined() && scale != 1) gradient.mul_(scale);
  if (division_ != nullptr) return;
  const at::Tensor earlier = std::exchange(set_aside_, {});
  if (is_main && earlier.defined()) {
    if (!gradient.defined()) {
      gradient = earlier;
    } else {
      gradient = earlier.is_sparse() ? gradient + earlier : earlier.add_(gradient);
    }
  }
}

void Parameter::complete_term() {
  if (division_ == nullptr) return;
  const IgnoreMarks all_are_pieces;
  at::Tensor& piece = tensor_.mutable_grad();
  if (!piece.defined()) piece = at::zeros({division_->cut.count}, tensor_.options());
  if (const at::Tensor earlier = std::exchange(set_aside_, {}); earlier.defined()) {
    piece.add_(piece_of_gradient(*division_, earlier));
  }
  piece = with_mark(piece, division_->gradient_mark);
}

}  // namespace ddplaunch
