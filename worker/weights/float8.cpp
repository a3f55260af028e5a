#include "worker/weights/float8.h"

#include <ATen/ATen.h>

namespace ddplaunch {
namespace {

// Files do not store the size of a block. This one is the usual size, and its last block may be
// short.
constexpr std::int64_t kUsualBlock = 128;

// How many values along a dimension share one scale. 0 if that is not clear.
std::int64_t block_length(std::int64_t values, std::int64_t scales) {
  if (scales == (values + kUsualBlock - 1) / kUsualBlock) return kUsualBlock;
  return scales > 0 && values % scales == 0 ? values / scales : 0;
}

}  // namespace

std::optional<std::string> find_scale(const StoredTensors& stored, const std::string& key) {
  if (!at::isFloat8Type(stored.at(key).dtype)) return std::nullopt;
  const std::size_t last_part = key.rfind('.') + 1;
  // In spite of its name, weight_scale_inv is a factor too.
  for (const std::string& name : {key + "_scale", key + "_scale_inv",
                                  key.substr(0, last_part) + "scale_" + key.substr(last_part)}) {
    if (stored.contains(name)) return name;
  }
  return std::nullopt;
}

std::optional<StoredTensor> times_scale(const StoredTensor& weight, const StoredTensor& scale) {
  std::vector<std::int64_t> shape = scale.shape;
  const bool is_one_for_each_row =
      shape.size() == 1 && !weight.shape.empty() && shape[0] == weight.shape[0];
  if (c10::multiply_integers(shape) == 1 || is_one_for_each_row) {
    shape.resize(weight.shape.size(), 1);
  }
  if (shape.size() != weight.shape.size() || scale.dtype == at::ScalarType::Undefined ||
      !at::isFloatingType(scale.dtype)) {
    return std::nullopt;
  }
  std::vector<std::int64_t> blocks;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (blocks.emplace_back(block_length(weight.shape[dim], shape[dim])) == 0) return std::nullopt;
  }
  const auto fill = [weight, scale, shape, blocks](const at::Tensor& host) {
    at::Tensor factors = scale.read().to(at::kFloat).view(shape);
    for (std::int64_t dim = 0; dim < factors.dim(); ++dim) {
      if (factors.size(dim) == 1) continue;
      factors = factors.repeat_interleave(blocks[static_cast<std::size_t>(dim)], dim)
                    .narrow(dim, 0, host.size(dim));
    }
    host.copy_(weight.read().to(at::kFloat).mul_(factors));
  };
  return StoredTensor{.dtype = at::kFloat, .shape = weight.shape, .fill = fill};
}

}  // namespace ddplaunch
