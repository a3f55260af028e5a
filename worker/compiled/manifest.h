#pragma once

#include <torch/headeronly/core/ScalarType.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "worker/compiled/expression.h"

// What a .ddpm file says of its model. docs/compiled-format.md describes each field.
namespace ddplaunch::ddpm {

inline constexpr int kFormatVersion = 1;
inline constexpr std::int64_t kDynamic = -1;

struct Target {
  std::string device;
  std::string processor;
  std::string gpu;
};

struct StateEntry {
  std::string kind;
  std::vector<std::string> names;
  std::vector<std::int64_t> strides;
  bool requires_grad = false;
  std::string block;
};

struct Input {
  std::string name;
  std::string dtype;
  std::vector<std::int64_t> shape;
  bool requires_grad = false;
};

struct Layout {
  std::string dtype;
  std::vector<SizeExpression> shape;
  std::vector<SizeExpression> strides;
};

struct Pass {
  std::size_t code = 0;
  std::vector<Layout> inputs;
};

struct Graph {
  Pass forward;
  std::optional<Pass> backward;
  std::size_t outputs = 0;
  std::vector<std::size_t> written;
  std::vector<std::size_t> saved;
  std::vector<std::size_t> differentiable;
  std::vector<std::size_t> gradients;
};

// "state", "input" or "result", and an index among those.
using Source = std::pair<std::string, std::size_t>;

struct Call {
  std::size_t graph = 0;
  std::string block;
  std::vector<Source> inputs;
};

struct Condition {
  std::string text;
  SizeExpression holds;
};

struct Mode {
  std::vector<Condition> conditions;
  std::vector<Call> calls;
  std::vector<std::string> output_names;
  std::vector<Source> outputs;
};

struct Manifest {
  std::string torch_version;
  Target target;
  std::string class_name;
  std::string autocast;
  std::vector<StateEntry> state;
  std::vector<Input> inputs;
  std::vector<Graph> graphs;
  std::map<std::string, Mode> modes;
};

// These throw Error. Its text follows the file's name.
Manifest decode_manifest(std::string_view text);
c10::ScalarType dtype_named(std::string_view name);

// `processor` is the highest level of x86-64 that this machine has.
void require_runnable(const Manifest& manifest, std::string_view torch_version,
                      std::string_view processor);
std::string_view processor_level();

// Compiled code checks nothing, and would read past a tensor of another shape.
DynamicSizes match_shapes(const std::vector<Input>& inputs, const Mode& mode,
                          const std::vector<std::vector<std::int64_t>>& shapes);

}  // namespace ddplaunch::ddpm
