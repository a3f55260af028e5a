#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "worker/comm/group.h"

// Collectives between whole tensors and the pieces that Cut gives each rank. Each call starts one,
// and returns what ends it, which on a device orders the current stream and does not block. The
// tensors may differ in dtype and device. `caller` is what errors name the collective by.
namespace ddplaunch {

using Reduction = std::function<std::vector<at::Tensor>()>;
using Gathering = std::function<void(const std::vector<at::Tensor>& wholes)>;

// Ends with this rank's piece of each sum. The wholes may be freed as soon as it has started.
Reduction start_reduce_scatter(const Group& group, const std::string& caller,
                               std::vector<at::Tensor> wholes, bool in_bfloat16);

// Ends by filling contiguous wholes, which have `sizes` values and need no memory until then. The
// pieces must not change meanwhile. Given no wholes, on all ranks, it is called off.
Gathering start_all_gather(const Group& group, const std::string& caller,
                           const std::vector<at::Tensor>& pieces,
                           const std::vector<std::int64_t>& sizes);

// This rank's piece. It is a view if `whole` is contiguous.
at::Tensor own_piece(const Group& group, const at::Tensor& whole);

// The gradient itself if it is fit to travel, or else a dense copy in row-major order.
at::Tensor as_sent(const at::Tensor& gradient, bool in_bfloat16);

}  // namespace ddplaunch
