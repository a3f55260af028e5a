#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "worker/formats/stored_tensor.h"
#include "worker/model/parameter_registry.h"

namespace ddplaunch {

// A checkpoint has this key for a tensor whose shape has changed since it was tracked.
inline std::string key_of_resized_mark(const std::string& key) {
  return "ddplaunch/resized/" + key;
}

// A restore in two stages. First each tracked item says what it needs, which changes nothing. If
// all items fit, run() then overwrites them.
class LoadPlan {
 public:
  // A parameter that the checkpoint leaves out, and the digest that it must have already.
  struct Frozen {
    std::string key;
    at::Tensor parameter;
    std::uint64_t digest;
  };

  LoadPlan(StoredTensors stored, ParameterRegistry& registry)
      : stored_(std::move(stored)), registry_(registry) {}

  ParameterRegistry& registry() const { return registry_; }

  bool has(const std::string& key) const { return stored_.contains(key); }
  // The keys of what was tracked under this name.
  std::vector<std::string> keys_of(const std::string& name) const;
  // The names that the checkpoint has.
  std::set<std::string> names() const;

  // Each of these adds a problem if the key is absent, or has another dtype or shape.
  void fill(const std::string& key, const at::Tensor& target);
  // If the checkpoint says that the tensor was resized, or if `is_resized`, it gets the stored
  // shape.
  void fill_or_resize(const std::string& key, const at::Tensor& target, bool is_resized);
  // The target gets only the values that `layout` gives this rank.
  void fill(const std::string& key, const at::Tensor& like, const Layout& layout,
            std::function<at::Tensor()> target);
  // Returns whether the checkpoint leaves the key out, because it had the values of a frozen
  // parameter. If so, adds that parameter to frozen().
  bool expect_if_frozen(const std::string& key, at::ScalarType dtype, const at::Tensor& parameter);
  // For a number that a checkpoint need not have.
  template <class Number>
  std::optional<Number> number_if_any(const std::string& key) {
    return has(key) ? number<Number>(key) : std::nullopt;
  }
  template <class Number>
  std::optional<Number> number(const std::string& key) {
    const auto* found = claim(key, c10::CppTypeToScalarType<Number>::value, at::IntArrayRef());
    return found != nullptr ? std::optional(found->read().template item<Number>()) : std::nullopt;
  }
  // A row of any length. Null after a problem.
  const StoredTensor* row(const std::string& key, at::ScalarType dtype) {
    return claim(key, dtype, std::nullopt);
  }
  const StoredTensor* bytes(const std::string& key) { return row(key, at::kByte); }

  void then(std::function<void()> action) { actions_.push_back(std::move(action)); }
  void add_problem(std::string problem) { problems_.push_back(std::move(problem)); }
  // Adds a problem for each key under `name` that no item has asked for.
  void require_all_claimed(const std::string& name);

  const std::vector<std::string>& problems() const { return problems_; }
  const std::vector<Frozen>& frozen() const { return frozen_; }
  void run(const std::function<void()>& on_progress);

 private:
  const StoredTensor* claim(const std::string& key, at::ScalarType dtype,
                            std::optional<at::IntArrayRef> shape);

  StoredTensors stored_;
  ParameterRegistry& registry_;
  std::set<std::string> claimed_;
  std::vector<std::string> problems_;
  std::vector<Frozen> frozen_;
  std::vector<std::function<void()>> actions_;
  InPlaceReader reader_;
};

}  // namespace ddplaunch
