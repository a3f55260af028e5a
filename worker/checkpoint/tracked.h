#pragma once

#include <set>
#include <string>
#include <vector>

#include "worker/checkpoint/state.h"

namespace ddplaunch {

// The keys that ddplaunch adds start with this name.
inline constexpr std::string_view kReservedName = "ddplaunch";

// A checkpoint's tensors, on one rank.
struct StateDict {
  Entries shared;  // One copy is saved, for all ranks.
  Entries own;
};

// What a trainer has asked to have saved, by name.
class Tracked {
 public:
  enum class Scope : std::uint8_t { kEverything, kModules, kNoCallbacks };

  explicit Tracked(ParameterRegistry& registry) : registry_(registry) {}

  // Throws Error if the item cannot be saved.
  void add(const std::string& name, const detail::Trackable& what, bool per_rank);

  StateDict collect(Scope scope) const;
  // A rank that the checkpoint does not know keeps its current per-rank state.
  void plan(Scope scope, bool rank_is_new, LoadPlan& load_plan) const;

  // Those of the modules and of the averages. One may be listed twice.
  Tensors parameters() const;
  bool has(const std::string& name) const;
  bool has_any_per_rank() const;

 private:
  struct Item {
    std::string name;
    StatePtr state;
    bool per_rank = false;
    bool is_module = false;
    bool holds_parameters = false;
    bool calls_back = false;
    Tensors parameters{};

    bool is_in(Scope scope) const {
      return scope == Scope::kModules ? is_module : scope == Scope::kEverything || !calls_back;
    }
  };

  StatePtr make_state(const detail::Trackable& what, bool per_rank) const;
  std::unordered_map<TensorId, Entry> parameter_keys(bool per_rank) const;

  ParameterRegistry& registry_;
  std::vector<Item> items_;
};

}  // namespace ddplaunch
