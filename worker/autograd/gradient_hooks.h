#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "worker/compat/autograd.h"

namespace ddplaunch {

// Hooks of ours that run around the trainer's hooks, for one backward. The nodes must outlive this.
class TemporaryHooks {
 public:
  TemporaryHooks() = default;
  TemporaryHooks(const TemporaryHooks&) = delete;
  TemporaryHooks& operator=(const TemporaryHooks&) = delete;
  ~TemporaryHooks();

  // The hooks of the node's tensors see gradients without the loss scale, in at least 32 bits.
  void hide_loss_scale(torch::autograd::Node& node, const at::Tensor& loss_scale);
  // Runs after the node's other hooks.
  void change_gradients(torch::autograd::Node& node,
                        std::function<at::Tensor(const at::Tensor&)> change);

 private:
  using Change = std::function<at::Tensor(std::size_t index, const at::Tensor& gradient)>;
  class Hook;

  void add(torch::autograd::Node& node, bool is_first, Change change);

  std::vector<std::pair<torch::autograd::Node*, const Hook*>> added_;
};

}  // namespace ddplaunch
