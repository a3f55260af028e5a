#pragma once

#include <boost/json/value.hpp>
#include <cstdint>
#include <vector>

namespace ddplaunch {

// The sizes of the inputs' dynamic dimensions in one call.
using DynamicSizes = std::vector<std::int64_t>;

// A number, ["size", i] for dynamic size i, or an operator's name followed by its operands.
using SizeExpression = boost::json::value;

// A comparison gives 1 or 0. Throws Error for an unknown operator.
std::int64_t evaluate(const SizeExpression& expression, const DynamicSizes& sizes);

}  // namespace ddplaunch
