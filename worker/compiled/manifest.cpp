#include "worker/compiled/manifest.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <boost/describe/class.hpp>
#include <boost/json/value_to.hpp>

#include "common/error.h"
#include "proto/json.h"
#include "worker/formats/dtypes.h"

namespace ddplaunch::ddpm {

BOOST_DESCRIBE_STRUCT(Target, (), (device, processor, gpu))
BOOST_DESCRIBE_STRUCT(StateEntry, (), (kind, names, strides, requires_grad, block))
BOOST_DESCRIBE_STRUCT(Input, (), (name, dtype, shape, requires_grad))
BOOST_DESCRIBE_STRUCT(Layout, (), (dtype, shape, strides))
BOOST_DESCRIBE_STRUCT(Pass, (), (code, inputs))
BOOST_DESCRIBE_STRUCT(Graph, (),
                      (forward, backward, outputs, written, saved, differentiable, gradients))
BOOST_DESCRIBE_STRUCT(Call, (), (graph, block, inputs))
BOOST_DESCRIBE_STRUCT(Condition, (), (text, holds))
BOOST_DESCRIBE_STRUCT(Mode, (), (conditions, calls, output_names, outputs))
BOOST_DESCRIBE_STRUCT(Manifest, (),
                      (torch_version, target, class_name, autocast, state, inputs, graphs, modes))

namespace {

std::string describe_wanted(const Input& input) {
  std::vector<std::string> sizes;
  sizes.reserve(input.shape.size());
  for (const std::int64_t size : input.shape) {
    sizes.push_back(size == kDynamic ? "any" : std::to_string(size));
  }
  return fmt::format("[{}]", fmt::join(sizes, ", "));
}

}  // namespace

Manifest decode_manifest(std::string_view text) try {
  const boost::json::value parsed = proto::parse_json(text);
  const auto version = parsed.at("format_version").to_number<std::int64_t>();
  if (version != kFormatVersion) {
    throw Error(
        "it has format version {}, and this ddplaunch reads version {}. Upgrade ddplaunch, or "
        "export the model with this one.",
        version, kFormatVersion);
  }
  return boost::json::value_to<Manifest>(parsed);
} catch (const boost::system::system_error& error) {
  throw Error("its manifest is malformed ({}). Export the model again.", error.code().message());
}

c10::ScalarType dtype_named(std::string_view name) {
  if (name == "complex128") return c10::ScalarType::ComplexDouble;
  if (const Dtype* dtype = find_dtype(&Dtype::in_python, name)) return dtype->type;
  throw Error("it uses the dtype {}, which ddplaunch lacks. Export the model in another.", name);
}

void require_runnable(const Manifest& manifest, std::string_view torch_version,
                      std::string_view processor) {
  if (manifest.torch_version != torch_version) {
    throw Error(
        "it was compiled with PyTorch {0}, and this ddplaunch has LibTorch {1}. Export the model "
        "again with torch=={1}.",
        manifest.torch_version, torch_version);
  }
  if (manifest.target.processor > processor) {  // The levels' names are in alphabetical order.
    throw Error(
        "it was compiled for {} processors, and this one is {}. Export the model on this machine, "
        "or with ATEN_CPU_CAPABILITY={} set.",
        manifest.target.processor, processor, processor == "x86-64-v3" ? "avx2" : "default");
  }
}

std::string_view processor_level() {
  if (__builtin_cpu_supports("x86-64-v4")) return "x86-64-v4";
  return __builtin_cpu_supports("x86-64-v3") ? "x86-64-v3" : "x86-64";
}

DynamicSizes match_shapes(const std::vector<Input>& inputs, const Mode& mode,
                          const std::vector<std::vector<std::int64_t>>& shapes) {
  DynamicSizes sizes;
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    const Input& input = inputs[index];
    const std::vector<std::int64_t>& shape = shapes.at(index);
    if (!std::ranges::equal(input.shape, shape, [](std::int64_t wanted, std::int64_t size) {
          return wanted == kDynamic || wanted == size;
        })) {
      throw Error(
          "input '{}' has the shape {}, but was exported as {}. Give it that shape, or export the "
          "model with more dynamic_dims.",
          input.name, shape, describe_wanted(input));
    }
    if (std::ranges::count(shape, 0) > 0) {
      throw Error("input '{}' has the shape {}, and compiled code takes no empty tensor.",
                  input.name, shape);
    }
    for (std::size_t dim = 0; dim < shape.size(); ++dim) {
      if (input.shape[dim] == kDynamic) sizes.push_back(shape[dim]);
    }
  }
  for (const auto& [text, holds] : mode.conditions) {
    if (evaluate(holds, sizes) != 0) continue;
    throw Error(
        "its code is right only if {}, and the inputs have the shapes {}. Give it other shapes, or "
        "export the model with an example like these.",
        text, shapes);
  }
  return sizes;
}

}  // namespace ddplaunch::ddpm
