#include <gmock/gmock.h>

#include <boost/json/parse.hpp>

#include "tests/support/error_from.h"
#include "worker/compiled/manifest.h"

namespace ddplaunch::ddpm {
namespace {

std::int64_t value_at_7_and_3(const char* text) {
  return evaluate(boost::json::parse(text), {7, 3});
}

TEST(SizeExpression, FollowsPythonsArithmetic) {
  const std::vector<std::pair<const char*, std::int64_t>> cases{
      {R"(["add", 1, ["mul", 2, ["size", 0], ["size", 1]]])", 43},
      {R"(["floordiv", ["mul", -1, ["size", 0]], 2])", -4},
      {R"(["mod", -7, ["size", 1]])", 2},
      {R"(["pow", ["size", 1], 2])", 9},
      {R"(["trunc", ["mul", -0.5, ["size", 0]]])", -3},
      {R"(["floor", ["div", 7, 2]])", 3},
      {R"(["ceil", ["div", 7, 2]])", 4},
      {R"(["max", 1, ["min", 9, ["size", 0]], 5])", 7},
      {R"(["and", ["le", 7, 7], ["ge", 7, 7], ["lt", 3, 7], ["gt", 7, 3], ["ne", 3, 7]])", 1},
      {R"(["or", ["lt", 7, 7], ["gt", 7, 7], ["eq", 3, 7], ["not", 1]])", 0}};
  for (const auto& [text, value] : cases) EXPECT_EQ(value_at_7_and_3(text), value) << text;
  EXPECT_THAT(error_from([] { value_at_7_and_3(R"(["log", 1])"); }), testing::HasSubstr("'log'"));
}

TEST(CompiledManifest, CodeRunsOnItsOwnLevelOfProcessorOrAHigherOne) {
  const auto why = [](const char* built_for, const char* here) {
    Manifest manifest;
    manifest.torch_version = "2.11.0";
    manifest.target.processor = built_for;
    return error_from([&] { require_runnable(manifest, "2.11.0", here); });
  };
  EXPECT_THAT(why("x86-64-v4", "x86-64-v3"), testing::HasSubstr("ATEN_CPU_CAPABILITY=avx2"));
  EXPECT_THAT(why("x86-64-v3", "x86-64"), testing::HasSubstr("ATEN_CPU_CAPABILITY=default"));
  EXPECT_EQ(why("x86-64-v3", "x86-64-v3"), "(nothing was thrown)");
  EXPECT_EQ(why("x86-64", "x86-64-v4"), "(nothing was thrown)");
}

TEST(CompiledManifest, AMalformedOneIsAnError) {
  for (const char* text : {"", "[]", R"({"format_version": 1})"}) {
    EXPECT_THAT(error_from([&] { decode_manifest(text); }), testing::HasSubstr("malformed"));
  }
}

}  // namespace
}  // namespace ddplaunch::ddpm
