#include "worker/parallel/parameter.h"

#include <algorithm>
#include <array>
#include <utility>

#include "common/error.h"

namespace ddplaunch {
namespace {

// We go by the name, as a TorchScript module shows nothing else. C++ and Python use the same names.
bool is_weight_of_an_rnn(std::string_view name) {
  name.remove_prefix(name.rfind('.') + 1);
  return std::ranges::any_of(
      std::array{"weight_ih_l", "weight_hh_l", "weight_hr_l", "bias_ih_l", "bias_hh_l"},
      [&](const char* start) { return name.starts_with(start); });
}

void add_earlier(const at::Tensor& earlier, at::Tensor& gradient) {
  if (!earlier.defined()) return;
  if (!gradient.defined()) {
    gradient = earlier;
  } else {
    gradient = earlier.is_sparse() ? gradient + earlier : earlier.add_(gradient);
  }
}

}  // namespace

// Sees each gradient just before it is added to .grad(). torch::autograd::grad does not call it.
class Parameter::GradientHook final : public torch::autograd::FunctionPreHook {
 public:
  // The node owns both the hook and the tensor, so a reference is safe and makes no cycle.
  GradientHook(const at::Tensor& tensor, std::shared_ptr<HookState> state)
      : tensor_(tensor), state_(std::move(state)) {}

  variable_list operator()(const variable_list& gradients) override {
    at::Tensor gradient = gradients[0];
    if (!gradient.defined()) return gradients;
    // FSDP writes its gradients to .grad() itself, so this one has not come through the block.
    if (state_->is_fsdp) {
      throw Error(
          "the loss uses {} directly, but that is only this rank's shard of a sharded weight. Use "
          "it only through its block's forward; for a penalty on its size, use weight_decay.",
          state_->full_name);
    }
    std::optional<Expected>& expected = state_->expected;
    if (!expected) {
      ParameterRegistry::active().unreduced.add(tensor_, state_->full_name,
                                                LocalBecause::kPlainBackward);
      return gradients;
    }
    if (!std::exchange(expected->has_gradient, false)) {
      throw Error(
          "{} got a gradient from a backward() inside ctx.backward, which the other ranks cannot "
          "reduce. To run a layer again in backward, use ddplaunch::recompute.",
          state_->full_name);
    }
    if (expected->is_zeros && has_gradient_hooks(tensor_)) gradient = at::zeros_like(gradient);
    // Only a C++ module can tell us in advance that its gradients are sparse.
    if (gradient.is_sparse() && !state_->keep_sparse) gradient = gradient.to_dense();
    if (expected->scale != 1) return {gradient * expected->scale};
    // Autograd may use this very tensor as .grad(), which we then reduce in place.
    return {!tensor_.grad().defined() && shares_memory(gradient) ? gradient.clone() : gradient};
  }

 private:
  const at::Tensor& tensor_;
  std::shared_ptr<HookState> state_;
};

Parameter::Parameter(const NamedTensor& named, const std::string& model_name,
                     const ReplicaOptions& options, const ProcessGroup& shard_group,
                     ParameterRegistry& registry)
    : tensor_(named.tensor),
      name_(named.name()),
      unreduced_(&registry.unreduced),
      hook_(std::make_shared<HookState>()),
      layout_(registry.layout_of(tensor_)),
      sharding_(layout_.sharding),
      storage_(tensor_.storage().getWeakStorageImpl()),
      strides_(tensor_.strides().vec()),
      options_(tensor_.options()) {
  hook_->full_name = fmt::format("parameter '{}' of {}", name_, model_name);
  hook_->keep_sparse = named.sparse_gradient;
  hook_->is_fsdp = sharding_ != nullptr;
  if (!tensor_.is_leaf()) {
    throw Error(
        "{} is computed from another tensor, so it can get no gradient. Register a leaf: detach() "
        "it first.",
        full_name());
  }
  if (is_fsdp()) registry.sharding_of(tensor_)->gathers_16_bit = options.gather_16_bit;
  if (options.split == Split::kState && !is_fsdp() && !has_sparse_gradient()) {
    sharding_ = &registry.add_sharded(tensor_, shard_group, /*is_fsdp=*/false, tensor_.sizes(),
                                      full_name());
  }
  tensor_.mutable_grad().reset();  // A gradient from before ctx.replicate differs between ranks.
  follow_tensor();
}

void Parameter::follow_tensor() {
  NodePtr current = accumulator_of(tensor_);
  const bool has_moved = !uses_storage(tensor_, storage_);
  // On a GPU, flatten_parameters() and to() move an RNN's weights into one new block for cuDNN.
  // Their values and their autograd nodes stay.
  const bool is_flattened = has_moved && is_weight_of_an_rnn(name_) && !is_fsdp() &&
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
  accumulator_->add_pre_hook(std::make_unique<GradientHook>(*leaf_at(accumulator_.get()), hook_));
}

bool Parameter::is_held_elsewhere(std::size_t references,
                                  std::size_t references_to_accumulator) const {
  if (!accumulator_) return tensor_.use_count() > references + 1;
  return tensor_.use_count() > references + 2 ||  // The accumulator holds the tensor too.
         std::cmp_greater(accumulator_.use_count(), references_to_accumulator + 1);
}

void Parameter::begin_accumulation() {
  if (!has_local_gradient()) reduced_earlier_ = std::exchange(tensor_.mutable_grad(), {});
}

void Parameter::end_accumulation() {
  if (!tensor_.grad().defined()) {  // A custom function may give a parameter no gradient.
    tensor_.mutable_grad() = std::exchange(reduced_earlier_, {});
    return;
  }
  if (is_fsdp()) tensor_.mutable_grad() = sharding_->shard_of_gradient(tensor_.grad());
  local_version_ = version_of(tensor_.grad());
  unreduced_->add(tensor_, full_name(), LocalBecause::kAccumulating);
}

bool Parameter::drop_local_gradient_if_cleared() {
  if (!has_local_gradient()) return false;
  // If the version is unchanged, we need not read the values, which would wait for the device.
  const at::Tensor& gradient = tensor_.grad();
  const bool is_untouched = gradient.defined() && version_of(gradient) == local_version_;
  if (is_untouched || !is_cleared(gradient)) return false;
  local_version_.reset();
  reduced_earlier_.reset();
  return true;
}

void Parameter::begin_reduction() {
  begin_accumulation();
  local_version_.reset();
  had_reduced_gradient_ = reduced_earlier_.defined();
  unreduced_->remove(tensor_);
}

void Parameter::reduce_earlier_gradient_too(bool is_main) {
  if (sharding_ != nullptr || layout_.partition != nullptr) return;
  const at::Tensor earlier = std::exchange(reduced_earlier_, {});
  if (is_main) add_earlier(earlier, tensor_.mutable_grad());
}

void Parameter::end_reduction(bool is_used) {
  at::Tensor& gradient = tensor_.mutable_grad();
  if (sharding_ != nullptr) {
    const BypassShardGuards all_are_shards;
    if (!gradient.defined()) gradient = at::zeros(sharding_->shard_shape(), tensor_.options());
    if (const at::Tensor earlier = std::exchange(reduced_earlier_, {}); earlier.defined()) {
      gradient.add_(sharding_->shard_of_gradient(earlier));
    }
    gradient = with_guard(gradient, sharding_->gradient_guard);
  } else if (layout_.partition != nullptr) {
    if (const at::Tensor earlier = std::exchange(reduced_earlier_, {}); earlier.defined()) {
      gradient.add_(without_guard(earlier));
    }
    gradient = with_guard(gradient, layout_.partition->gradient_guard);
  }
  add_earlier(std::exchange(reduced_earlier_, {}), gradient);
  if (!is_used && !had_reduced_gradient_) gradient.reset();
}

}  // namespace ddplaunch
