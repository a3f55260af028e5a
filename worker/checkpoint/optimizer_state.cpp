#include <c10/util/Type.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <array>
#include <cstdint>
#include <memory>
#include <set>
#include <variant>
#include <vector>

#include "common/error.h"
#include "worker/checkpoint/state.h"

namespace ddplaunch {
namespace {

namespace optim = torch::optim;

// We store the fields of LibTorch's optimizers by name. Its own files use addresses and positions.
struct OptimizerField {
  const char* name;
  std::variant<double*, bool*, std::int64_t*, at::Tensor*> place;
};
using OptimizerFields = std::vector<OptimizerField>;

struct OptimizerKind {
  const char* name;
  bool (*includes)(const torch::optim::Optimizer&);
  OptimizerFields (*options)(torch::optim::OptimizerOptions&);
  OptimizerFields (*state)(torch::optim::OptimizerParamState&);
  std::unique_ptr<torch::optim::OptimizerParamState> (*new_state)();
};

template <class Options>
  requires std::same_as<Options, optim::AdamOptions> || std::same_as<Options, optim::AdamWOptions>
OptimizerFields fields_of(Options& options) {
  return {{"lr", &options.lr()},
          {"beta1", &std::get<0>(options.betas())},
          {"beta2", &std::get<1>(options.betas())},
          {"eps", &options.eps()},
          {"weight_decay", &options.weight_decay()},
          {"amsgrad", &options.amsgrad()}};
}

template <class Moments>
  requires std::same_as<Moments, optim::AdamParamState> ||
           std::same_as<Moments, optim::AdamWParamState>
OptimizerFields fields_of(Moments& state) {
  return {{"step", &state.step()},
          {"exp_avg", &state.exp_avg()},
          {"exp_avg_sq", &state.exp_avg_sq()},
          {"max_exp_avg_sq", &state.max_exp_avg_sq()}};
}

OptimizerFields fields_of(optim::SGDOptions& options) {
  return {{"lr", &options.lr()},
          {"momentum", &options.momentum()},
          {"dampening", &options.dampening()},
          {"weight_decay", &options.weight_decay()},
          {"nesterov", &options.nesterov()}};
}

OptimizerFields fields_of(optim::SGDParamState& state) {
  return {{"momentum_buffer", &state.momentum_buffer()}};
}

OptimizerFields fields_of(optim::RMSpropOptions& options) {
  return {{"lr", &options.lr()},
          {"alpha", &options.alpha()},
          {"eps", &options.eps()},
          {"weight_decay", &options.weight_decay()},
          {"momentum", &options.momentum()},
          {"centered", &options.centered()}};
}

OptimizerFields fields_of(optim::RMSpropParamState& state) {
  return {{"step", &state.step()},
          {"square_avg", &state.square_avg()},
          {"momentum_buffer", &state.momentum_buffer()},
          {"grad_avg", &state.grad_avg()}};
}

OptimizerFields fields_of(optim::AdagradOptions& options) {
  return {{"lr", &options.lr()},
          {"lr_decay", &options.lr_decay()},
          {"weight_decay", &options.weight_decay()},
          {"initial_accumulator_value", &options.initial_accumulator_value()},
          {"eps", &options.eps()}};
}

OptimizerFields fields_of(optim::AdagradParamState& state) {
  return {{"step", &state.step()}, {"sum", &state.sum()}};
}

template <class Optimizer, class Options, class ParamState>
OptimizerKind optimizer_kind(const char* name) {
  return {
      .name = name,
      .includes = [](const auto& any) { return dynamic_cast<const Optimizer*>(&any) != nullptr; },
      .options = [](auto& any) { return fields_of(dynamic_cast<Options&>(any)); },
      .state = [](auto& any) { return fields_of(dynamic_cast<ParamState&>(any)); },
      .new_state = []() -> std::unique_ptr<optim::OptimizerParamState> {
        return std::make_unique<ParamState>();
      }};
}

const OptimizerKind& kind_of(const optim::Optimizer& optimizer) {
  static const std::array kinds{
      optimizer_kind<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>("AdamW"),
      optimizer_kind<optim::Adam, optim::AdamOptions, optim::AdamParamState>("Adam"),
      optimizer_kind<optim::SGD, optim::SGDOptions, optim::SGDParamState>("SGD"),
      optimizer_kind<optim::RMSprop, optim::RMSpropOptions, optim::RMSpropParamState>("RMSprop"),
      optimizer_kind<optim::Adagrad, optim::AdagradOptions, optim::AdagradParamState>("Adagrad")};
  for (const OptimizerKind& kind : kinds) {
    if (kind.includes(optimizer)) return kind;
  }
  throw Error(
      "its class is {}, and only the state of AdamW, Adam, SGD, RMSprop and Adagrad is known. "
      "Track it with a save and a load function.",
      c10::demangle(typeid(optimizer).name()));
}

using torch::optim::OptimizerParamGroup;
using torch::optim::OptimizerParamState;

void collect_fields(const OptimizerFields& fields, const std::string& prefix,
                    const at::Tensor& owner, const ShardSpec* owners_sharding, Entries& entries) {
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
    const ShardSpec* sharding =
        std::holds_alternative<at::Tensor*>(place) ? owners_sharding : nullptr;
    if (sharding != nullptr && value.sizes() != at::IntArrayRef(sharding->range.count)) {
      throw Error(
          "it has state for all of {}, which is split among the ranks. Use ddplaunch::AdamW, "
          "Adam or SGD, and call ctx.replicate before restore().",
          sharding->name());
    }
    entries.push_back({prefix + name, value, owner, sharding});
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
  const ShardSpec* sharding = load_plan.registry().sharding_of(parameter);
  load_plan.fill(key, parameter, sharding, [find = std::move(find), parameter, sharding] {
    at::Tensor& moment = *find();
    if (moment.defined() && !moment.is_sparse()) return moment;
    // An optimizer creates its state in the same way, at its first step.
    moment = sharding != nullptr ? at::empty({sharding->range.count}, parameter.options())
                                 : at::empty_like(parameter.detach());
    return moment;
  });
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
        registry_(registry) {}

  void collect(const std::string& name, Entries& entries) const override {
    entries.push_back({name + "/kind", tensor_of_bytes(kind_.name)});
    std::int64_t number = 0;
    for (const auto& [group, members] : groups(name)) {
      collect_fields(kind_.options(group->options()), prefix_of_group(name, number), {}, nullptr,
                     entries);
      for (const auto& [prefix, parameter] : members) {
        entries.push_back({prefix + "group", tensor_of_number(number)});
        const auto state = optimizer_.state().find(id_of(parameter));
        if (state == optimizer_.state().end()) continue;
        collect_fields(kind_.state(*state->second), prefix, parameter,
                       registry_.sharding_of(parameter), entries);
      }
      ++number;
    }
  }

  void plan(const std::string& name, LoadPlan& load_plan) const override {
    const auto* kind = load_plan.bytes(name + "/kind");
    if (kind != nullptr && bytes_in(*kind) != kind_.name) {
      load_plan.add_problem(fmt::format("'{}' is {} in the checkpoint and {} here", name,
                                        bytes_in(*kind), kind_.name));
    }
    for (const auto& [group, members] : groups(name)) {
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
      const auto options = [this, own = group] { return kind_.options(own->options()); };
      for (const std::int64_t number : numbers) {
        plan_fields(load_plan, prefix_of_group(name, number), {}, options(), options);
      }
    }
  }

 private:
  struct Member {
    std::string prefix;
    at::Tensor parameter;
  };
  using Groups = std::vector<std::pair<OptimizerParamGroup*, std::vector<Member>>>;

  static std::string prefix_of_group(const std::string& name, std::int64_t number) {
    return fmt::format("{}/groups/{}/", name, number);
  }

  // The groups that have parameters. A tied weight is listed once.
  Groups groups(const std::string& name) const {
    const auto keys = keys_();
    std::set<TensorId> seen;
    Groups all;
    for (OptimizerParamGroup& group : optimizer_.param_groups()) {
      std::vector<Member> members;
      for (const at::Tensor& parameter : group.params()) {
        if (!seen.insert(id_of(parameter)).second) continue;
        const auto key = keys.find(id_of(parameter));
        if (key == keys.end()) {
          throw Error(
              "it steps a parameter ({}) that nothing tracked holds, and its state is saved under "
              "the parameter's name. Track the module before its optimizer, and both alike.",
              describe_shape(parameter.scalar_type(), parameter.sizes()));
        }
        members.push_back({fmt::format("{}/state/{}/", name, key->second), parameter});
      }
      if (!members.empty()) all.emplace_back(&group, std::move(members));
    }
    return all;
  }

  void plan_state(LoadPlan& load_plan, const std::string& prefix,
                  const at::Tensor& parameter) const {
    TensorId address = id_of(parameter);
    const auto example = kind_.new_state();
    const OptimizerFields fields = kind_.state(*example);
    if (!load_plan.has(prefix + fields[0].name)) {  // The parameter had no state.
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
};

}  // namespace

StatePtr state_of(torch::optim::Optimizer& optimizer, ParameterKeys keys,
                  ParameterRegistry& registry) {
  return std::make_unique<OptimizerState>(optimizer, std::move(keys), registry);
}

}  // namespace ddplaunch
