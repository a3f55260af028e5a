#include "worker/comm/objects.h"

#include <gtest/gtest.h>

#include <cmath>

#include "worker/metrics/report.h"

namespace ddplaunch {
namespace {

TEST(Objects, AnyNameAndAnyNumberArriveUnchanged) {
  const Means means{
      {"", 0.1 + 0.2}, {" 1 2\n", 5e-324}, {std::string("a\0b", 3), 3}, {"\xff", -INFINITY}};
  EXPECT_EQ(decode_object<Means>(encode_object(means)), means);
  EXPECT_TRUE(std::isnan(decode_object<Means>(encode_object(Means{{"a", NAN}})).at("a")));
}

}  // namespace
}  // namespace ddplaunch
