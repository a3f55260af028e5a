#include <map>
#include <set>

#include "common/error.h"
#include "worker/checkpoint/optimizer_kinds.h"
#include "worker/checkpoint/state.h"
#include "worker/optim/step.h"

namespace ddplaunch {
namespace {

using torch::optim::OptimizerParamState;

constexpr const char* kSparseSuffix = "_sparse_dim";

void collect_fields(const OptimizerFields& fields, const std::string& prefix,
                    const at::Tensor& owner, const Layout& owners_layout, Entries& entries) {
  for (const auto& [name, place] : fields) {
    const at::Tensor value = std::visit(
        []<class Value>(const Value* held) {
          if constexpr (std::same_as<Value, at::Tensor>) {
            // SGD's momentum is sparse where the gradient is.
            return held->defined() && held->is_sparse() ? held->to_dense() : *held;
          } else {
            return tensor_of_number(*held);
          }
        },
        place);
    if (!value.defined()) continue;
    const Layout layout = std::holds_alternative<at::Tensor*>(place) ? owners_layout : Layout();
    const ShardSpec* sharding = layout.sharding;
    if (sharding != nullptr && value.sizes() != sharding->shard_shape()) {
      throw Error(
          "it has state for all of {}, which is split among the ranks. Use ddplaunch::AdamW, "
          "Adam or SGD, and call ctx.replicate before restore().",
          sharding->name());
    }
    entries.push_back({prefix + name, value, owner, layout});
    if (const auto* held = std::get_if<at::Tensor*>(&place);
        held != nullptr && (*held)->is_sparse()) {
      entries.push_back(
          {prefix + name + kSparseSuffix, tensor_of_number((*held)->sparse_dim()), owner});
    }
  }
}

// `find` is called only when the field is written, as the field may not exist before that.
template <class Number>
void plan_field(LoadPlan& load_plan, const std::string& key, const at::Tensor& /*parameter*/,
                std::function<Number*()> find) {
  if (const auto stored = load_plan.number<Number>(key)) {
    load_plan.then([find = std::move(find), value = *stored] { *find() = value; });
  }
}

void plan_field(LoadPlan& load_plan, const std::string& key, const at::Tensor& parameter,
                std::function<at::Tensor*()> find) {
  if (!load_plan.has(key)) {
    load_plan.then([find = std::move(find)] { find()->reset(); });
    return;
  }
  const Layout layout = load_plan.registry().layout_of_state(parameter);
  load_plan.fill(key, parameter, layout, [find, parameter, sharding = layout.sharding] {
    at::Tensor& moment = *find();
    if (moment.defined() && !moment.is_sparse()) return moment;
    // An optimizer creates its state in the same way, at its first step.
    moment = sharding != nullptr ? at::empty(sharding->shard_shape(), parameter.options())
                                 : at::empty_like(parameter.detach());
    return moment;
  });
  if (const auto dims = load_plan.number_if_any<std::int64_t>(key + kSparseSuffix)) {
    load_plan.then([find = std::move(find), dims = *dims] { *find() = find()->to_sparse(dims); });
  }
}

// `examples` has the names and types of what `real` will return.
void plan_fields(LoadPlan& load_plan, const std::string& prefix, const at::Tensor& parameter,
                 const OptimizerFields& examples, const std::function<OptimizerFields()>& real) {
  for (std::size_t index = 0; index < examples.size(); ++index) {
    std::visit(
        [&]<class Value>(Value* /*example*/) {
          plan_field(
              load_plan, prefix + examples[index].name, parameter,
              std::function([real, index] { return std::get<Value*>(real()[index].place); }));
        },
        examples[index].place);
  }
}

class OptimizerState final : public State {
 public:
  OptimizerState(torch::optim::Optimizer& optimizer, ParameterKeys keys,
                 ParameterRegistry& registry)
      : optimizer_(optimizer),
        kind_(kind_of(optimizer)),
        keys_(std::move(keys)),
        registry_(registry),
        first_groups_(optimizer.param_groups().size()) {}

  void collect(const std::string& name, Entries& entries) const override {
    settle_skipped_steps(optimizer_);
    entries.push_back({name + "/kind", tensor_of_bytes(kind_.name)});
    std::int64_t number = 0;
    for (const auto& [index, members] : groups(name)) {
      if (index >= first_groups_) {
        entries.push_back({prefix_of_group(name, number) + "was_added", tensor_of_number(true)});
      }
      collect_fields(options_of(index), prefix_of_group(name, number), {}, {}, entries);
      for (const auto& [prefix, parameter] : members) {
        entries.push_back({prefix + "group", tensor_of_number(number)});
        const auto state = optimizer_.state().find(id_of(parameter));
        if (state == optimizer_.state().end()) continue;
        collect_fields(kind_.state(*state->second), prefix, parameter,
                       registry_.layout_of_state(parameter), entries);
      }
      ++number;
    }
  }

  void plan(const std::string& name, LoadPlan& load_plan) const override {
    settle_skipped_steps(optimizer_);
    const auto* kind = load_plan.bytes(name + "/kind");
    if (kind != nullptr && bytes_in(*kind) != kind_.name) {
      load_plan.add_problem(fmt::format("'{}' is {} in the checkpoint and {} here", name,
                                        bytes_in(*kind), kind_.name));
    }
    for (const auto& [index, members] : plan_groups(name, load_plan)) {
      // A group's options follow its parameters, in whatever order the groups come.
      std::set<std::int64_t> numbers;
      for (const auto& [prefix, parameter] : members) {
        if (const auto number = load_plan.number<std::int64_t>(prefix + "group")) {
          numbers.insert(*number);
        }
        plan_state(load_plan, prefix, parameter);
      }
      if (numbers.size() > 1) {
        load_plan.add_problem(fmt::format("'{}' has in one group what the checkpoint has in {}",
                                          name, numbers.size()));
      }
      const auto options = [this, own = index] { return options_of(own); };
      for (const std::int64_t number : numbers) {
        load_plan.number_if_any<bool>(prefix_of_group(name, number) + "was_added");
        plan_fields(load_plan, prefix_of_group(name, number), {},
                    kind_.options(optimizer_.defaults()), options);
      }
    }
  }

 private:
  struct Member {
    std::string prefix;
    at::Tensor parameter;
  };
  // Each has its index among the optimizer's groups.
  using Groups = std::vector<std::pair<std::size_t, std::vector<Member>>>;

  OptimizerFields options_of(std::size_t group) const {
    return kind_.options(optimizer_.param_groups().at(group).options());
  }

  static std::string prefix_of_group(const std::string& name, std::int64_t number) {
    return fmt::format("{}/groups/{}/", name, number);
  }

  static std::string prefix_of_state(const std::string& name, const std::string& key) {
    return fmt::format("{}/state/{}/", name, key);
  }

  // The groups that have parameters. A tied weight is listed once.
  Groups groups(const std::string& name) const {
    const auto keys = keys_();
    std::set<TensorId> seen;
    Groups all;
    for (std::size_t index = 0; index < optimizer_.param_groups().size(); ++index) {
      std::vector<Member> members;
      for (const at::Tensor& parameter : optimizer_.param_groups()[index].params()) {
        if (!seen.insert(id_of(parameter)).second) continue;
        const auto key = keys.find(id_of(parameter));
        if (key == keys.end()) {
          throw Error(
              "it steps a parameter ({}) that nothing tracked holds, and its state is saved under "
              "the parameter's name. Track the module before its optimizer, and both alike.",
              describe_shape(parameter.scalar_type(), parameter.sizes()));
        }
        members.push_back({prefix_of_state(name, key->second.key), parameter});
      }
      if (!members.empty()) all.emplace_back(index, std::move(members));
    }
    return all;
  }

  // The groups that the optimizer will have. Those that the trainer has added since track() follow
  // the checkpoint: the restore adds the ones that it has, and removes those that it lacks.
  Groups plan_groups(const std::string& name, LoadPlan& load_plan) const {
    Groups all = groups(name);
    std::size_t count = optimizer_.param_groups().size();
    while (!all.empty() && all.back().first >= first_groups_ &&
           !load_plan.has(all.back().second[0].prefix + "group")) {
      count = all.back().first;
      all.pop_back();
    }
    load_plan.then([this, count] { remove_groups_after(count); });
    for (const auto& [number, members] : groups_only_in(load_plan, name, all)) {
      if (!load_plan.has(prefix_of_group(name, number) + "was_added")) {
        load_plan.add_problem(fmt::format(
            "'{}' has more parameters in the checkpoint. If a call of add_param_group has added "
            "them, make that call before restore()",
            name));
        continue;
      }
      std::vector<at::Tensor> parameters;
      for (const Member& member : members) parameters.push_back(member.parameter);
      load_plan.then([this, parameters] { optimizer_.add_param_group(parameters); });
      for (const auto& [prefix, parameter] : members) {
        // It has taken steps, so the trainer has unfrozen it when it added the group.
        if (has_state(load_plan, prefix)) {
          load_plan.then([own = parameter] { own.requires_grad_(true); });
        }
      }
      all.emplace_back(count++, members);
    }
    return all;
  }

  // By their numbers in the checkpoint.
  std::map<std::int64_t, std::vector<Member>> groups_only_in(LoadPlan& load_plan,
                                                             const std::string& name,
                                                             const Groups& present) const {
    std::map<std::string, at::Tensor> absent;  // Sorted, as all ranks need the same order.
    for (const auto& [id, entry] : keys_()) absent[prefix_of_state(name, entry.key)] = entry.tensor;
    for (const auto& [index, members] : present) {
      for (const Member& member : members) absent.erase(member.prefix);
    }
    std::map<std::int64_t, std::vector<Member>> found;
    for (const auto& [prefix, parameter] : absent) {
      if (const auto number = load_plan.number_if_any<std::int64_t>(prefix + "group")) {
        found[*number].push_back({prefix, parameter});
      }
    }
    return found;
  }

  void remove_groups_after(std::size_t count) const {
    for (auto& groups = optimizer_.param_groups(); groups.size() > count; groups.pop_back()) {
      for (const at::Tensor& parameter : groups.back().params()) {
        optimizer_.state().erase(id_of(parameter));
      }
    }
  }

  bool has_state(const LoadPlan& load_plan, const std::string& prefix) const {
    return load_plan.has(prefix + kind_.state(*kind_.new_state())[0].name);
  }

  void plan_state(LoadPlan& load_plan, const std::string& prefix,
                  const at::Tensor& parameter) const {
    TensorId address = id_of(parameter);
    const auto example = kind_.new_state();
    const OptimizerFields fields = kind_.state(*example);
    if (!has_state(load_plan, prefix)) {
      load_plan.then([this, address] { optimizer_.state().erase(address); });
      return;
    }
    plan_fields(load_plan, prefix, parameter, fields, [this, address] {
      std::unique_ptr<OptimizerParamState>& state = optimizer_.state()[address];
      if (!state) state = kind_.new_state();
      return kind_.state(*state);
    });
  }

  torch::optim::Optimizer& optimizer_;
  const OptimizerKind& kind_;
  ParameterKeys keys_;
  ParameterRegistry& registry_;
  std::size_t first_groups_;  // How many groups the optimizer had when it was tracked.
};

}  // namespace

StatePtr state_of(torch::optim::Optimizer& optimizer, ParameterKeys keys,
                  ParameterRegistry& registry) {
  return std::make_unique<OptimizerState>(optimizer, std::move(keys), registry);
}

}  // namespace ddplaunch
