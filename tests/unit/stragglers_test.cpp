#include "worker/metrics/stragglers.h"

#include <gmock/gmock.h>

namespace ddplaunch {
namespace {

TEST(Stragglers, ARankThatStaysSlowGetsOneWarning) {
  Stragglers stragglers;
  for (int period = 1; period < 9; ++period) {
    const auto warnings = stragglers.add({{1}, {2}, {1.1}});
    ASSERT_EQ(warnings.size(), period == 3 ? 1U : 0U);
    EXPECT_THAT(warnings, testing::Each(testing::StartsWith("rank 1 is slower")));
  }
}

TEST(Stragglers, PassingAndSmallDelaysGetNone) {
  Stragglers stragglers;
  for (int period = 0; period < 30; ++period) {
    EXPECT_THAT(stragglers.add({{period % 3 == 0 ? 0.01 : 50}, {0.01}, {0.03}, {0.01}}),
                testing::IsEmpty());
  }
}

TEST(Stragglers, WaitsForTheDeviceMakeNobodySlow) {
  Stragglers one_rank_waits;
  Stragglers host_is_hidden;
  for (int period = 0; period < 9; ++period) {
    EXPECT_THAT(one_rank_waits.add({{1, 9}, {1, 0}, {1, 0}}), testing::IsEmpty());
    EXPECT_THAT(host_is_hidden.add({{4, 6}, {1, 9}, {1, 9}}), testing::IsEmpty());
  }
}

}  // namespace
}  // namespace ddplaunch
