#include "worker/comm/mesh_plan.h"

#include <gmock/gmock.h>

#include "tests/support/error_from.h"

namespace ddplaunch {
namespace {

TEST(MeshPlan, ANodeIsOneLaunchersRanksOnOneMachine) {
  EXPECT_THAT(number_nodes({{"a", 0}, {"a", 1}, {"a", 0}, {"b", 0}, {"b", 1}}),
              testing::ElementsAre(0, 0, 1, 2, 2));
  EXPECT_THAT(number_nodes({{"b", 0}, {"a", 0}, {"b", 1}, {"a", 1}}),
              testing::ElementsAre(0, 1, 0, 1));
}

TEST(MeshPlan, TheDefaultKeepsEachShardGroupInOneNode) {
  const std::vector two_by_four{0, 0, 0, 0, 1, 1, 1, 1};
  EXPECT_EQ(mesh_shape({}, two_by_four), (MeshPoint{2, 4, 1}));
  EXPECT_EQ(mesh_shape({.tensor = 2}, two_by_four), (MeshPoint{2, 2, 2}));
  EXPECT_EQ(mesh_shape({.tensor = 8}, two_by_four), (MeshPoint{1, 1, 8}));
  EXPECT_EQ(mesh_shape({.replicate = 1}, two_by_four), (MeshPoint{1, 8, 1}));
  EXPECT_EQ(mesh_shape({.shard = 2}, two_by_four), (MeshPoint{4, 2, 1}));
  EXPECT_EQ(mesh_shape({}, {0, 0, 0, 0, 1, 1}), (MeshPoint{3, 2, 1}));
  EXPECT_EQ(mesh_shape({}, {0}), (MeshPoint{1, 1, 1}));
}

TEST(MeshPlan, RanksThatAreDealtOutInTurnStillFillItNodeByNode) {
  const std::vector nodes{0, 1, 0, 1, 0, 1, 0, 1};
  EXPECT_EQ(mesh_coordinates({2, 2, 2}, nodes, 0), (MeshPoint{0, 0, 0}));
  EXPECT_EQ(mesh_coordinates({2, 2, 2}, nodes, 2), (MeshPoint{0, 0, 1}));
  EXPECT_EQ(mesh_coordinates({2, 2, 2}, nodes, 5), (MeshPoint{1, 1, 0}));
}

TEST(MeshPlan, SizesThatDoNotFitAreRefused) {
  constexpr int kHuge = 1 << 30;
  for (const MeshOptions options : {MeshOptions{4, 0, 1},
                                    {0, 4, 1},
                                    {0, 0, 4},
                                    {2, 2, 1},
                                    {0, 0, 0},
                                    {-2, -3, 1},
                                    {0, 7, 1},
                                    {7, 0, 1},
                                    {kHuge, kHuge, 1}}) {
    EXPECT_THAT(error_from([&] { mesh_shape(options, std::vector(6, 0)); }),
                testing::HasSubstr("the job has 6 ranks"));
  }
}

}  // namespace
}  // namespace ddplaunch
