#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>

#include "worker/formats/stored_tensor.h"

// How a checkpoint records a frozen parameter whose values it leaves out. The record's key has the
// digest of the values, and its tensor has their dtype and shape.
namespace ddplaunch {

std::string key_of_frozen(const std::string& key, std::uint64_t digest);
at::Tensor record_of_frozen(at::ScalarType dtype, at::IntArrayRef shape);

// Replaces each record with a tensor that has a digest and no values. Throws Error if one is
// malformed.
void unpack_frozen(StoredTensors& tensors);

// The digest of a tensor whose values start at index `first` of a larger one. The digests of shards
// add up to that of the full tensor. The device and the strides do not matter.
std::uint64_t digest_of_values(const at::Tensor& tensor, std::int64_t first);

}  // namespace ddplaunch
