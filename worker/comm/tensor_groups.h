#pragma once

#include <algorithm>
#include <utility>

#include "worker/comm/backend.h"

// A collective or a foreach kernel takes only tensors of one dtype and device at a time.
namespace ddplaunch {

using Indices = std::vector<std::size_t>;

// Groups the tensors by `key`, in the order of first appearance. Device numbers differ by rank.
template <class Key>
std::vector<Indices> group_by(const Tensors& tensors, Key key) {
  std::vector<Indices> groups;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const auto found = std::ranges::find(groups, key(tensors[index]),
                                         [&](const Indices& one) { return key(tensors[one[0]]); });
    (found == groups.end() ? groups.emplace_back() : *found).push_back(index);
  }
  return groups;
}

inline auto dtype_and_device(const at::Tensor& tensor) {
  return std::pair(tensor.scalar_type(), tensor.device());
}

template <class Item>
std::vector<Item> select(const std::vector<Item>& items, const Indices& indices) {
  std::vector<Item> chosen;
  chosen.reserve(indices.size());
  for (const std::size_t index : indices) chosen.push_back(items[index]);
  return chosen;
}

}  // namespace ddplaunch
