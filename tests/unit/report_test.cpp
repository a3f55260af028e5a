#include "worker/metrics/report.h"

#include <gtest/gtest.h>

#include <cmath>

namespace ddplaunch {
namespace {

using namespace std::chrono_literals;

TEST(Report, AveragesEachNameOverTheRanksThatLoggedIt) {
  const Means means =
      merge_means({{{"loss", {1, 3}}, {"val acc", {0.5, 1}}}, {{"loss", {3, 1}}}, {}});
  EXPECT_EQ(format_report(7, means), "step 7  loss 1.5  val acc 0.5");
  EXPECT_TRUE(merge_means({{}, {}}).empty());
}

TEST(Report, KeepsNanAndStaysOneLineThatNoTerminalObeys) {
  EXPECT_EQ(format_report(1, {{"a\nb", NAN}, {R"(größe "{}")", 2}, {"\u009b2J", 3}}),
            R"(step 1  "a\nb" nan  größe "{}" 2  "\x9b2J" 3)");
}

TEST(Report, ComesAtRoundStepsEveryFewSeconds) {
  EXPECT_EQ(next_report_step(1, 1, 0s), 10);
  EXPECT_EQ(next_report_step(100, 90, 90ms), 500);
  EXPECT_EQ(next_report_step(100, 50, 3s), 120);
  EXPECT_EQ(next_report_step(7, 1, 1min), 8);
}

}  // namespace
}  // namespace ddplaunch
