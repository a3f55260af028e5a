#include <set>

#include "worker/checkpoint/optimizer_fields.h"
#include "worker/checkpoint/state.h"

namespace ddplaunch {
namespace {

using torch::optim::OptimizerParamGroup;
using torch::optim::OptimizerParamState;

void collect_fields(const OptimizerFields& fields, const std::string& prefix,
                    const at::Tensor& owner, Entries& entries) {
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
    const Division* piece_of =
        std::holds_alternative<at::Tensor*>(place) ? division_of(owner) : nullptr;
    if (piece_of != nullptr && value.sizes() != at::IntArrayRef(piece_of->cut.count)) {
      throw Error(
          "it has state for all of {}, which is split among the ranks. Use ddplaunch::AdamW, "
          "Adam or SGD, and call ctx.replicate before restore().",
          piece_of->name());
    }
    entries.push_back({prefix + name, value, owner, piece_of});
  }
}

// `find` gives the field when the time has come to write it.
template <class Number>
void plan_field(Restoration& restoration, const std::string& key, const at::Tensor& /*parameter*/,
                std::function<Number*()> find) {
  if (const auto stored = restoration.number<Number>(key)) {
    restoration.then([find = std::move(find), value = *stored] { *find() = value; });
  }
}

void plan_field(Restoration& restoration, const std::string& key, const at::Tensor& parameter,
                std::function<at::Tensor*()> find) {
  if (!restoration.has(key)) {
    restoration.then([find = std::move(find)] { find()->reset(); });
    return;
  }
  const Division* piece_of = division_of(parameter);
  restoration.fill(key, parameter, piece_of, [find = std::move(find), parameter, piece_of] {
    at::Tensor& moment = *find();
    if (moment.defined() && !moment.is_sparse()) return moment;
    // An optimizer makes its state at the first step, and just like this.
    moment = piece_of != nullptr ? at::empty({piece_of->cut.count}, parameter.options())
                                 : at::empty_like(parameter.detach());
    return moment;
  });
}

// `examples` has the names and types of what `real` will return.
void plan_fields(Restoration& restoration, const std::string& prefix, const at::Tensor& parameter,
                 const OptimizerFields& examples, const std::function<OptimizerFields()>& real) {
  for (std::size_t index = 0; index < examples.size(); ++index) {
    std::visit(
        [&]<class Value>(Value* /*example*/) {
          plan_field(
              restoration, prefix + examples[index].name, parameter,
              std::function([real, index] { return std::get<Value*>(real()[index].place); }));
        },
        examples[index].place);
  }
}

class OptimizerState final : public State {
 public:
  OptimizerState(torch::optim::Optimizer& optimizer, ParameterKeys keys)
      : optimizer_(optimizer), kind_(kind_of(optimizer)), keys_(std::move(keys)) {}

  void collect(const std::string& name, Entries& entries) const override {
    entries.push_back({name + "/kind", tensor_of_bytes(kind_.name)});
    std::int64_t number = 0;
    for (const auto& [group, members] : groups(name)) {
      collect_fields(kind_.options(group->options()), prefix_of_group(name, number), {}, entries);
      for (const auto& [prefix, parameter] : members) {
        entries.push_back({prefix + "group", tensor_of_number(number)});
        const auto state = optimizer_.state().find(parameter.unsafeGetTensorImpl());
        if (state == optimizer_.state().end()) continue;
        collect_fields(kind_.state(*state->second), prefix, parameter, entries);
      }
      ++number;
    }
  }

  void plan(const std::string& name, Restoration& restoration) const override {
    const auto* kind = restoration.bytes(name + "/kind");
    if (kind != nullptr && bytes_in(*kind) != kind_.name) {
      restoration.object(fmt::format("'{}' is {} in the checkpoint and {} here", name,
                                     bytes_in(*kind), kind_.name));
    }
    for (const auto& [group, members] : groups(name)) {
      // A group's options follow its parameters, in whatever order the groups come.
      std::set<std::int64_t> numbers;
      for (const auto& [prefix, parameter] : members) {
        if (const auto number = restoration.number<std::int64_t>(prefix + "group")) {
          numbers.insert(*number);
        }
        plan_state(restoration, prefix, parameter);
      }
      if (numbers.size() > 1) {
        restoration.object(fmt::format("'{}' has in one group what the checkpoint has in {}", name,
                                       numbers.size()));
      }
      const auto options = [this, own = group] { return kind_.options(own->options()); };
      for (const std::int64_t number : numbers) {
        plan_fields(restoration, prefix_of_group(name, number), {}, options(), options);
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

  // Those that have parameters, with a tied weight once.
  Groups groups(const std::string& name) const {
    const auto keys = keys_();
    std::set<const c10::TensorImpl*> seen;
    Groups all;
    for (OptimizerParamGroup& group : optimizer_.param_groups()) {
      std::vector<Member> members;
      for (const at::Tensor& parameter : group.params()) {
        if (!seen.insert(parameter.unsafeGetTensorImpl()).second) continue;
        const auto key = keys.find(parameter.unsafeGetTensorImpl());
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

  void plan_state(Restoration& restoration, const std::string& prefix,
                  const at::Tensor& parameter) const {
    // NOLINTNEXTLINE(misc-const-correctness): the optimizer's keys are not const.
    void* address = parameter.unsafeGetTensorImpl();
    const auto example = kind_.new_state();
    const OptimizerFields fields = kind_.state(*example);
    if (!restoration.has(prefix + fields[0].name)) {  // It had not been stepped yet.
      restoration.then([this, address] { optimizer_.state().erase(address); });
      return;
    }
    plan_fields(restoration, prefix, parameter, fields, [this, address] {
      std::unique_ptr<OptimizerParamState>& state = optimizer_.state()[address];
      if (!state) state = kind_.new_state();
      return kind_.state(*state);
    });
  }

  torch::optim::Optimizer& optimizer_;
  const OptimizerKind& kind_;
  ParameterKeys keys_;
};

}  // namespace

StatePtr state_of(torch::optim::Optimizer& optimizer, ParameterKeys keys) {
  return std::make_unique<OptimizerState>(optimizer, std::move(keys));
}

}  // namespace ddplaunch
