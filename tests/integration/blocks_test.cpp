// Jobs with sharded blocks and split state, judged from outside.

#include <gmock/gmock.h>

#include "tests/integration/scenario_job.h"

namespace {

TEST(Blocks, AModelBuiltBlockByBlockIsNeverWholeOnTheHost) {
  const auto result = launch(scenario(4, {"build_block_by_block"}));
  const std::string label = "blocks held: ";
  ASSERT_THAT(result.output, testing::HasSubstr(label));
  // Its own shards make 4, and the block that is being cut up is there with a copy.
  EXPECT_LT(std::stod(result.output.substr(result.output.find(label) + label.size())), 8);
}

TEST(Blocks, EachMistakeStopsTheJobWithItsCause) {
  EXPECT_EQ(launch(scenario(3, {"mistake_with_blocks", "none"})).code, 0);
  const std::vector<std::pair<std::string, std::vector<std::string>>> cases{
      {"shape", {"sharded block 1 differs between ranks", "(Float [4, 3])"}},
      {"no_replica", {"of sharded block", "is in no replica"}},
      {"rate", {"root cause: rank 2", "parameter '0.weight'", "at the same rate"}},
      {"lone_export",
       {"export_weights, which with Sharded blocks or parallel layers every rank calls"}},
      {"order", {"out of step", "sharded block 0's all_gather", "sharded block 1's all_gather"}},
      {"penalty", {"the loss uses parameter '0.weight'", "weight_decay"}},
      {"no_graph", {"also where the weight is 0"}}};
  for (const auto& [how, parts] : cases) {
    SCOPED_TRACE(how);
    expect_refusal(launch(scenario(3, {"mistake_with_blocks", how})), 1, parts);
  }
  EXPECT_THAT(launch(scenario(3, {"mistake_with_blocks", "stale"})).output,
              testing::HasSubstr("modified by an inplace operation"));
}

}  // namespace
