#include "worker/capture/trace.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "worker/capture/recording.h"

namespace ddplaunch {
namespace {

bool reads_values_on_the_host(const c10::FunctionSchema& schema,
                              const std::vector<at::Tensor>& tensors) {
  static constexpr std::array kAlways{
      "aten::item",    "aten::_local_scalar_dense", "aten::equal",    "aten::allclose",
      "aten::nonzero", "aten::masked_select",       "aten::bincount", "aten::is_nonzero"};
  const std::string& name = schema.name();
  if (std::ranges::count(kAlways, name) > 0 || name.find("unique") != std::string::npos) {
    return true;
  }
  const auto is_mask = [](const at::Tensor& index) { return index.scalar_type() == at::kBool; };
  return name == "aten::index" && std::any_of(tensors.begin() + 1, tensors.end(), is_mask);
}

// Leaves out objects, such as generators, whose text has their address.
std::string describe_value(const c10::IValue& value) {
  const bool is_plain = value.isScalar() || value.isString() || value.isIntList() ||
                        value.isDoubleList() || value.isBoolList();
  return is_plain ? c10::str(value) : "";
}

}  // namespace

void Trace::add_own(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage() || outside_.contains(storage_id_of(tensor))) {
    return;
  }
  own_.try_emplace(storage_id_of(tensor), tensor.storage().getWeakStorageImpl());
}

void Trace::before(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  // zero_grad() calls it for the last step's gradients, and it touches no value.
  if (schema.name() == "aten::detach_") return;
  if (reads_values_on_the_host(schema, tensors_among(arguments))) {
    throw cannot_capture(fmt::format("{} reads a tensor's values on the host", schema.name()),
                         "Use an operator of fixed shape, such as where, or return the tensor.");
  }
  Call call;
  std::vector<std::string> parts;
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    const c10::IValue& argument = arguments[index];
    if (std::string text = describe_value(argument); !text.empty()) {
      parts.push_back(std::move(text));
    }
    for (const at::Tensor& tensor : tensors_among(argument)) {
      if (tensor.device() != device_ && (tensor.dim() > 0 || !tensor.is_cpu())) {
        throw cannot_capture(
            fmt::format("{} gets a tensor on {}", schema.name(), tensor.device().str()),
            "Make it on ctx.device(), or pass it as an argument.");
      }
      parts.push_back(describe(tensor, is_written(schema.arguments()[index]), call));
    }
  }
  call.text = fmt::format("{}({})", schema.name(), fmt::join(parts, ", "));
  calls_.push_back(std::move(call));
}

std::string Trace::describe(const at::Tensor& tensor, bool is_written, Call& call) {
  // A kernel takes a number on the host by value.
  if (tensor.device() != device_) return is_written ? "a number" : c10::str(tensor.item());
  if (tensor.has_storage() && !own_.contains(storage_id_of(tensor)) &&
      !may_be_made_unseen(tensor)) {
    call.outside.push_back(storage_id_of(tensor));
    outside_.try_emplace(storage_id_of(tensor), tensor.storage().getWeakStorageImpl());
    if (is_written) written_outside_.push_back(tensor.variable_data());
  }
  return fmt::format("{}", tensor.sizes().vec());
}

void Trace::after(c10::ArrayRef<c10::IValue> results) {
  for (const at::Tensor& tensor : tensors_among(results)) add_own(tensor);
}

bool Trace::outside_tensors_live() const {
  return std::ranges::none_of(outside_, [](const auto& item) { return item.second.expired(); });
}

std::optional<std::string> Trace::difference_from(const Trace& earlier) const {
  for (std::size_t index = 0; index < std::max(calls_.size(), earlier.calls_.size()); ++index) {
    const auto call_of = [index](const Trace& trace) {
      return index < trace.calls_.size() ? trace.calls_[index] : Call{"nothing"};
    };
    const Call now = call_of(*this);
    const Call then = call_of(earlier);
    if (now.text != then.text) {
      return fmt::format("it calls {} where an earlier step called {}", now.text, then.text);
    }
    if (now.outside != then.outside) {
      return fmt::format("its {} gets another tensor than in an earlier step", now.text);
    }
  }
  return std::nullopt;
}

}  // namespace ddplaunch
