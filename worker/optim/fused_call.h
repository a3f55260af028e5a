#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

namespace ddplaunch {

// One call of an optimizer's fused kernel. The host has counted the step already.
struct FusedCall {
  using Lists = std::vector<std::vector<at::Tensor>>;

  void run() const { kernel(lists); }

  // Updates only values [first, first + count) of each parameter. The tensors must be flat.
  void run_on_range(std::int64_t first, std::int64_t count) const {
    Lists ranges(lists.size());
    for (std::size_t list = 0; list < lists.size(); ++list) {
      for (const at::Tensor& tensor : lists[list]) {
        const std::int64_t length = std::min(count, tensor.numel() - first);
        if (length <= 0) continue;
        ranges[list].push_back(length == tensor.numel() ? tensor : tensor.narrow(0, first, length));
      }
    }
    if (!ranges[0].empty()) kernel(ranges);
  }

  Lists lists;  // The parameters, their gradients, and then each kind of state.
  std::function<void(const Lists&)> kernel;
};

using FusedCalls = std::vector<FusedCall>;

}  // namespace ddplaunch
