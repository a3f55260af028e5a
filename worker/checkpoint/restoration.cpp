#include "worker/checkpoint/restoration.h"

#include <utility>

namespace ddplaunch {

std::vector<std::string> Restoration::keys_of(const std::string& name) const {
  std::vector<std::string> keys;
  if (has(name)) keys.push_back(name);
  const std::string prefix = name + '/';
  for (auto item = stored_.lower_bound(prefix);
       item != stored_.end() && item->first.starts_with(prefix); ++item) {
    keys.push_back(item->first);
  }
  return keys;
}

std::set<std::string> Restoration::names() const {
  std::set<std::string> names;
  for (const auto& [key, tensor] : stored_) names.insert(key.substr(0, key.find('/')));
  return names;
}

void Restoration::fill(const std::string& key, const at::Tensor& target) {
  fill(key, target, shard_division_of(target), [target] { return target; });
}

void Restoration::fill(const std::string& key, const at::Tensor& like, const Division* piece_of,
                       std::function<at::Tensor()> target) {
  const auto* found =
      claim(key, like.scalar_type(), piece_of != nullptr ? piece_of->shape : like.sizes());
  if (found == nullptr) return;
  then([this, found, piece_of, target = std::move(target)] {
    reader_.read(
        piece_of != nullptr ? found->part(piece_of->cut.first, piece_of->cut.count) : *found,
        target());
  });
}

void Restoration::require_all_claimed(const std::string& name) {
  for (const std::string& key : keys_of(name)) {
    if (!claimed_.contains(key)) object(fmt::format("'{}' is only in the checkpoint", key));
  }
}

void Restoration::run(const std::function<void()>& on_progress) {
  for (const auto& action : actions_) {
    action();
    on_progress();
  }
}

const StoredTensor* Restoration::claim(const std::string& key, at::ScalarType dtype,
                                       std::optional<at::IntArrayRef> shape) {
  claimed_.insert(key);
  const auto found = stored_.find(key);
  if (found == stored_.end()) {
    object(fmt::format("'{}' is not in the checkpoint", key));
    return nullptr;
  }
  const StoredTensor& stored = found->second;
  if (stored.dtype == dtype && (shape ? *shape == stored.shape : stored.shape.size() == 1)) {
    return &stored;
  }
  object(fmt::format("'{}' is {} in the checkpoint and {} here", key,
                     describe_shape(stored.dtype, stored.shape),
                     shape ? describe_shape(dtype, *shape) : "a row of bytes"));
  return nullptr;
}

}  // namespace ddplaunch
