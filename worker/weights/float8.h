#pragma once

#include <optional>
#include <string>

#include "worker/formats/stored_tensor.h"

// Quantized files store a weight in 8-bit floating point, and beside it the scale to multiply it
// by.
namespace ddplaunch {

// The key of the scale that belongs to `key`, if it is such a weight.
std::optional<std::string> find_scale(const StoredTensors& stored, const std::string& key);

// The weight times its scale, which is for all values, for each row, or for each block. Nothing if
// the scale has any other shape.
std::optional<StoredTensor> times_scale(const StoredTensor& weight, const StoredTensor& scale);

}  // namespace ddplaunch
