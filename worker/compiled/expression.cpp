#include "worker/compiled/expression.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string_view>

#include "common/error.h"

namespace ddplaunch {
namespace {

using Unary = double (*)(double);
using Binary = double (*)(double, double);

double truth(bool holds) { return holds ? 1 : 0; }

// Python's rules. A double is exact for any size that a tensor can have.
// NOLINTNEXTLINE(misc-no-recursion): the parser of the JSON limits the depth.
double value_of(const SizeExpression& expression, const DynamicSizes& sizes) {
  static const std::map<std::string_view, Unary> unary{
      {"floor", [](double x) { return std::floor(x); }},
      {"ceil", [](double x) { return std::ceil(x); }},
      {"trunc", [](double x) { return std::trunc(x); }},
      {"not", [](double x) { return truth(x == 0); }}};
  static const std::map<std::string_view, Binary> binary{
      {"add", [](double x, double y) { return x + y; }},
      {"mul", [](double x, double y) { return x * y; }},
      {"pow", [](double x, double y) { return std::pow(x, y); }},
      {"div", [](double x, double y) { return x / y; }},
      {"floordiv", [](double x, double y) { return std::floor(x / y); }},
      {"mod", [](double x, double y) { return x - y * std::floor(x / y); }},
      {"max", [](double x, double y) { return std::max(x, y); }},
      {"min", [](double x, double y) { return std::min(x, y); }},
      {"eq", [](double x, double y) { return truth(x == y); }},
      {"ne", [](double x, double y) { return truth(x != y); }},
      {"lt", [](double x, double y) { return truth(x < y); }},
      {"le", [](double x, double y) { return truth(x <= y); }},
      {"gt", [](double x, double y) { return truth(x > y); }},
      {"ge", [](double x, double y) { return truth(x >= y); }},
      {"and", [](double x, double y) { return truth(x != 0 && y != 0); }},
      {"or", [](double x, double y) { return truth(x != 0 || y != 0); }}};

  if (expression.is_number()) return expression.to_number<double>();
  const boost::json::array& parts = expression.as_array();
  const std::string_view name = parts.at(0).as_string();
  if (name == "size") return static_cast<double>(sizes.at(parts.at(1).to_number<std::size_t>()));
  double result = value_of(parts.at(1), sizes);
  if (unary.contains(name)) return unary.at(name)(result);
  if (!binary.contains(name)) throw Error("'{}' is no operator for sizes.", name);
  for (std::size_t index = 2; index < parts.size(); ++index) {
    result = binary.at(name)(result, value_of(parts[index], sizes));
  }
  return result;
}

}  // namespace

std::int64_t evaluate(const SizeExpression& expression, const DynamicSizes& sizes) {
  return std::llround(value_of(expression, sizes));
}

}  // namespace ddplaunch
