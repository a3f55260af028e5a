#include "common/environment.h"

#include <gmock/gmock.h>

#include "common/rank_sources.h"
#include "tests/support/error_from.h"

namespace ddplaunch {
namespace {

using testing::HasSubstr;

Variables of_rank_five() {
  return {{"RANK", "5"},
          {"WORLD_SIZE", "8"},
          {"LOCAL_RANK", "1"},
          {"LOCAL_WORLD_SIZE", "4"},
          {"MASTER_ADDR", "node0"},
          {"MASTER_PORT", "29500"}};
}

TEST(Environment, NoVariablesMeanAWorldOfOne) { EXPECT_EQ(read_rank_info({}), RankInfo()); }

TEST(Environment, WorkersReadWhatTheLauncherWrites) {
  const RankInfo info = read_rank_info(of_rank_five());
  EXPECT_EQ(info, (RankInfo{.rank = 5,
                            .world_size = 8,
                            .local_rank = 1,
                            .local_world_size = 4,
                            .master_addr = "node0",
                            .master_port = 29500}));
  const Settings settings{.device = DeviceKind::kCuda,
                          .backend = BackendKind::kGloo,
                          .collective_timeout = std::chrono::milliseconds(1500),
                          .log_every_steps = 7,
                          .devices = {3, 1},
                          .strict_placement = true,
                          .deterministic = true};
  Variables variables{{"TORCHELASTIC_USE_AGENT_STORE", "True"}};  // As if inside a torchrun job.
  write_rank_info(info, variables);
  write_settings(settings, variables);
  EXPECT_EQ(read_rank_info(variables), info);
  EXPECT_EQ(read_settings(variables), settings);
}

TEST(Environment, NamesTheVariableThatIsMissing) {
  for (const std::string name :
       {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"}) {
    Variables variables = of_rank_five();
    variables.erase(name);
    EXPECT_THAT(error_from([&] { read_rank_info(variables); }),
                testing::StartsWith(name + " is not set"));
  }
}

TEST(Environment, RefusesARankOutsideTheWorld) {
  Variables variables = of_rank_five();
  variables["RANK"] = "8";
  EXPECT_THAT(error_from([&] { read_rank_info(variables); }), HasSubstr("from 0 to 7"));
}

}  // namespace
}  // namespace ddplaunch
