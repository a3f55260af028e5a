#include "worker/checkpoint/tracked.h"

#include <algorithm>

#include "worker/data/loader.h"
#include "worker/formats/safetensors_file.h"

namespace ddplaunch {

void Tracked::add(const std::string& name, const detail::Trackable& what, bool per_rank) try {
  if (name.empty() || name.find('/') != std::string::npos || name == kReservedName ||
      name == "__metadata__") {
    throw Error("a name is not empty, has no slash, and is not '{}' or '__metadata__'.",
                kReservedName);
  }
  if (has(name)) throw Error("that name is taken. Choose another.");
  const bool is_module = std::holds_alternative<detail::ModuleRef>(what.target);
  Item item{.name = name,
            .state = make_state(what, per_rank),
            .per_rank = per_rank,
            .is_module = is_module,
            .holds_parameters = is_module || std::holds_alternative<at::Tensor*>(what.target),
            .calls_back = std::holds_alternative<detail::Accessors<std::string>>(what.target)};
  // A trainer's own function is not called until there is something to save.
  if (!item.calls_back) {
    Entries entries;
    item.state->collect(name, entries);
    if (entries.empty()) throw Error("it has no parameter and no buffer. Register them first.");
    for (const Entry& entry : entries) {
      if (per_rank && (registry_.layout_of(entry.tensor).is_divided() ||
                       registry_.layout_of_state(entry.owner).is_divided())) {
        throw Error("'{}' is divided among the ranks, which save it together. Use track.",
                    entry.key);
      }
      if (const auto reason = why_unsavable(entry.tensor)) {
        throw Error("'{}' {}. Or track it with a save and a load function.", entry.key, *reason);
      }
      if (entry.parameter.defined()) item.parameters.push_back(entry.parameter);
    }
  }
  items_.push_back(std::move(item));
} catch (const Error& error) {
  throw Error(kExitUsage, "cannot track '{}': {}", name, error.what());
}

StatePtr Tracked::make_state(const detail::Trackable& what, bool per_rank) const {
  return std::visit(
      [&]<class Target>(const Target& target) {
        if constexpr (std::same_as<Target, torch::optim::Optimizer*>) {
          return state_of(
              *target, [this, per_rank] { return parameter_keys(per_rank); }, registry_);
        } else if constexpr (std::same_as<Target, detail::Averages*>) {
          if (target == nullptr) throw Error("it has been moved from.");
          if (per_rank) throw Error("the ranks save an average together. Use track.");
          return state_of(*target, registry_);
        } else if constexpr (std::same_as<Target, detail::BatchStream*>) {
          if (target == nullptr) throw Error("the loader has been moved from.");
          if (per_rank) throw Error("a loader is at the same place on all ranks. Use track.");
          return state_of(static_cast<LoaderPipeline&>(*target));
        } else {
          return state_of(target);
        }
      },
      what.target);
}

std::unordered_map<TensorId, Entry> Tracked::parameter_keys(bool per_rank) const {
  Entries entries;
  for (const Item& item : items_) {
    if (item.holds_parameters && (per_rank || !item.per_rank)) {
      item.state->collect(item.name, entries);
    }
  }
  // A tensor with several keys uses the lowest, so the order of the calls to track does not matter.
  std::ranges::sort(entries, {}, &Entry::key);
  std::unordered_map<TensorId, Entry> keys;
  for (const Entry& entry : entries) keys.emplace(id_of(entry.tensor), entry);
  return keys;
}

StateDict Tracked::collect(Scope scope) const {
  StateDict contents;
  for (const Item& item : items_) {
    if (!item.is_in(scope)) continue;
    item.state->collect(item.name, item.per_rank ? contents.own : contents.shared);
  }
  for (Entry& entry : contents.shared) {
    if (!entry.layout.is_divided()) entry.layout = registry_.layout_of(entry.tensor);
  }
  return contents;
}

void Tracked::plan(Scope scope, bool rank_is_new, LoadPlan& load_plan) const {
  for (const Item& item : items_) {
    if (!item.is_in(scope) || (item.per_rank && rank_is_new)) continue;
    if (load_plan.keys_of(item.name).empty()) {
      load_plan.add_problem(fmt::format("'{}' is not in the checkpoint", item.name));
      continue;
    }
    item.state->plan(item.name, load_plan);
    load_plan.require_all_claimed(item.name);
  }
}

Tensors Tracked::parameters() const {
  Tensors all;
  for (const Item& item : items_) {
    all.insert(all.end(), item.parameters.begin(), item.parameters.end());
  }
  return all;
}

bool Tracked::has(const std::string& name) const {
  return std::ranges::count(items_, name, &Item::name) > 0;
}

bool Tracked::has_any_per_rank() const { return std::ranges::any_of(items_, &Item::per_rank); }

}  // namespace ddplaunch
