#include "worker/checkpoint/load_plan.h"

#include <ATen/ATen.h>

#include <utility>

namespace ddplaunch {

std::vector<std::string> LoadPlan::keys_of(const std::string& name) const {
  std::vector<std::string> keys;
  if (has(name)) keys.push_back(name);
  const std::string prefix = name + '/';
  for (auto item = stored_.lower_bound(prefix);
       item != stored_.end() && item->first.starts_with(prefix); ++item) {
    keys.push_back(item->first);
  }
  return keys;
}

std::set<std::string> LoadPlan::names() const {
  std::set<std::string> names;
  for (const auto& [key, tensor] : stored_) names.insert(key.substr(0, key.find('/')));
  return names;
}

void LoadPlan::fill(const std::string& key, const at::Tensor& target) {
  fill(key, target, registry_.layout_of(target), [target] { return target; });
}

void LoadPlan::fill_or_resize(const std::string& key, const at::Tensor& target, bool is_resized) {
  if (!has(key) || (!is_resized && !has(key_of_resized_mark(key))) ||
      stored_.at(key).shape == target.sizes()) {
    fill(key, target);
    return;
  }
  const at::Tensor like = at::empty({}, target.dtype()).expand(stored_.at(key).shape);
  fill(key, like, {}, [target, like] {
    target.set_data(at::empty(like.sizes(), target.options()));
    return target;
  });
}

void LoadPlan::fill(const std::string& key, const at::Tensor& like, const Layout& layout,
                    std::function<at::Tensor()> target) {
  const auto* found = claim(key, like.scalar_type(), layout.full_shape(like));
  if (found == nullptr) return;
  then([this, found, layout, target = std::move(target)] {
    reader_.read(layout.own_part_of(*found), target());
  });
}

bool LoadPlan::expect_if_frozen(const std::string& key, at::ScalarType dtype,
                                const at::Tensor& parameter) {
  const std::optional<std::uint64_t> digest = has(key) ? stored_.at(key).digest : std::nullopt;
  if (!digest) return false;
  if (claim(key, dtype, registry_.layout_of(parameter).full_shape(parameter)) != nullptr) {
    frozen_.push_back({key, parameter, *digest});
  }
  return true;
}

void LoadPlan::require_all_claimed(const std::string& name) {
  for (const std::string& key : keys_of(name)) {
    if (!claimed_.contains(key)) add_problem(fmt::format("'{}' is only in the checkpoint", key));
  }
}

void LoadPlan::run(const std::function<void()>& on_progress) {
  for (const auto& action : actions_) {
    action();
    on_progress();
  }
}

const StoredTensor* LoadPlan::claim(const std::string& key, at::ScalarType dtype,
                                    std::optional<at::IntArrayRef> shape) {
  claimed_.insert(key);
  const auto found = stored_.find(key);
  if (found == stored_.end()) {
    add_problem(fmt::format("'{}' is not in the checkpoint", key));
    return nullptr;
  }
  const StoredTensor& stored = found->second;
  if (stored.dtype == dtype && (shape ? *shape == stored.shape : stored.shape.size() == 1)) {
    return &stored;
  }
  add_problem(fmt::format("'{}' is {} in the checkpoint and {} here", key,
                          describe_shape(stored.dtype, stored.shape),
                          shape ? describe_shape(dtype, *shape) : "a row of bytes"));
  return nullptr;
}

}  // namespace ddplaunch
