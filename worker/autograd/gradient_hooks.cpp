#include "worker/autograd/gradient_hooks.h"

#include <ATen/ATen.h>

#include <memory>

namespace ddplaunch {
namespace {

at::Tensor beside(const at::Tensor& gradient, const at::Tensor& number) {
  return number.is_cpu() ? number : number.to(gradient.device());
}

}  // namespace

class TemporaryHooks::Hook final : public torch::autograd::FunctionPreHook {
 public:
  explicit Hook(Change change) : change_(std::move(change)) {}

  variable_list operator()(const variable_list& gradients) override {
    variable_list changed = gradients;
    for (std::size_t index = 0; index < changed.size(); ++index) {
      if (changed[index].defined()) changed[index] = change_(index, changed[index]);
    }
    return changed;
  }

 private:
  Change change_;
};

TemporaryHooks::~TemporaryHooks() {
  for (const auto& [node, hook] : added_) {
    std::erase_if(node->tensor_pre_hooks(), [&](const auto& any) { return any.get() == hook; });
  }
}

void TemporaryHooks::add(torch::autograd::Node& node, bool is_first, Change change) {
  auto hook = std::make_unique<Hook>(std::move(change));
  added_.emplace_back(&node, hook.get());
  auto& hooks = node.tensor_pre_hooks();
  hooks.insert(is_first ? hooks.begin() : hooks.end(), std::move(hook));
}

void TemporaryHooks::hide_loss_scale(torch::autograd::Node& node, const at::Tensor& loss_scale) {
  const auto scaled = std::make_shared<variable_list>(node.num_inputs());
  add(node, /*is_first=*/true, [scaled, loss_scale](std::size_t index, const at::Tensor& gradient) {
    scaled->at(index) = gradient;
    return gradient.to(at::promote_types(gradient.scalar_type(), at::kFloat)) /
           beside(gradient, loss_scale);
  });
  add(node, /*is_first=*/false,
      [scaled, loss_scale](std::size_t index, const at::Tensor& gradient) {
        const at::Tensor before = std::exchange(scaled->at(index), {});
        at::Tensor after = gradient * beside(gradient, loss_scale);
        if (!before.defined()) return after;
        // A hook that clips would hide an overflow from the scaler. Infinity times 0 is NaN.
        if (!after.is_sparse() || before.is_sparse()) after = after + before * 0;
        return after.to(before.scalar_type());
      });
}

void TemporaryHooks::change_gradients(torch::autograd::Node& node,
                                      std::function<at::Tensor(const at::Tensor&)> change) {
  add(node, /*is_first=*/false,
      [change = std::move(change)](std::size_t /*index*/, const at::Tensor& gradient) {
        return change(gradient);
      });
}

}  // namespace ddplaunch
