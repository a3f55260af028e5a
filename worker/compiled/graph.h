#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "worker/compiled/library.h"
#include "worker/compiled/manifest.h"

namespace ddplaunch {

// The compiled forward and backward of a block, or of what lies between blocks. To autograd, they
// are one operator.
struct CompiledGraph : std::enable_shared_from_this<CompiledGraph> {
  // The inputs are on `device`, and may have any strides. A weight may have any floating dtype.
  std::vector<at::Tensor> call(std::vector<at::Tensor> inputs, const DynamicSizes& sizes,
                               c10::Device device) const;

  std::string name;
  ddpm::Graph plan;
  std::shared_ptr<CompiledLibrary> forward;
  std::shared_ptr<CompiledLibrary> backward;  // Null if no output has a gradient.
};

}  // namespace ddplaunch
