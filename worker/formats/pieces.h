#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>

#include "worker/formats/stored_tensor.h"

// How a checkpoint holds a tensor of which no rank has the whole.
namespace ddplaunch {

// For the values of `key` from number `first` on, in row-major order.
std::string key_of_piece(const std::string& key, at::IntArrayRef shape, std::int64_t first);

// Puts each whole in the place of its pieces. Throws Error unless they make it up exactly.
void join_pieces(StoredTensors& tensors);

}  // namespace ddplaunch
