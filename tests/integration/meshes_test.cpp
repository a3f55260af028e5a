// Whole jobs on a mesh: checkpoints between meshes, restarts, several nodes, and mistakes.

#include <gmock/gmock.h>

#include <list>
#include <ranges>
#include <regex>

#include "tests/integration/nodes.h"
#include "tests/support/rig.h"

namespace {

using testing::DoubleNear;
using testing::HasSubstr;
using testing::Pointwise;

std::vector<std::string> meshed(const ResumableRun& run, int ranks, std::vector<std::string> wishes,
                                const std::vector<std::string>& flags = {}) {
  wishes.insert(wishes.begin(), {"meshed", "dir=" + run.directory().string()});
  return scenario(ranks, wishes, flags);
}

std::vector<double> values_named(const std::string& name, const JobResult& result) {
  EXPECT_EQ(result.code, 0) << result.output;
  std::vector<double> values;
  const std::regex line(name + R"( (\d[\d.]*))");
  for (std::sregex_iterator match(result.output.begin(), result.output.end(), line), end;
       match != end; ++match) {
    values.push_back(std::stod(match->str(1)));
  }
  return values;
}

std::uint64_t shared_bytes(const ddplaunch::proto::Manifest& manifest) {
  std::uint64_t bytes = 0;
  for (const auto& file : manifest.files) bytes += file.name.starts_with("shared") ? file.bytes : 0;
  return bytes;
}

// One launcher for each number of ranks. Returns the first one's result, with the others' output.
JobResult on_nodes(const std::vector<int>& sizes,
                   const std::function<std::vector<std::string>(int ranks)>& arguments) {
  const Launchers nodes(std::to_string(sizes.size()));
  std::list<Job> jobs;
  for (const int ranks : sizes) {
    jobs.emplace_back(nodes.command(static_cast<int>(jobs.size()), arguments(ranks)));
  }
  JobResult result = jobs.front().finish();
  for (Job& other : jobs | std::views::drop(1)) result.output += other.finish().output;
  return result;
}

TEST(Meshes, ARunGoesOnAsOneProcessWouldWhileItsMeshChanges) {
  const std::vector<double> expected = values_named("loss", launch(meshed(ResumableRun(), 1, {})));
  ASSERT_EQ(expected.size(), 12);
  const ResumableRun run;
  std::vector<double> losses;
  std::vector<double> logged;
  std::vector<std::int64_t> versions;
  const auto go_on = [&](const JobResult& result) {
    std::ranges::copy(values_named("loss", result), std::back_inserter(losses));
    std::ranges::copy(values_named("logged", result), std::back_inserter(logged));
    versions.push_back(run.newest().version);
  };
  const auto until = [](const char* step) {
    return std::vector<std::string>{"--log-every=1", "--max-steps", step};
  };
  go_on(launch(meshed(run, 8, {"replicate=2", "tensor=2", "sharded", "split"}, until("3"))));
  go_on(Rig::simulated().launch(meshed(run, 3, {"tensor=3"}, until("5"))));
  const auto hybrid = on_nodes(
      {2, 2}, [&](int ranks) { return meshed(run, ranks, {"sharded", "split"}, until("9")); });
  EXPECT_THAT(hybrid.output, HasSubstr("the mesh has replicate = 2, shard = 2 and tensor = 1."));
  go_on(hybrid);
  go_on(launch(meshed(run, 4, {"tensor=2", "split"}, until("12"))));
  EXPECT_THAT(losses, Pointwise(DoubleNear(1e-9), expected));
  EXPECT_THAT(logged, Pointwise(DoubleNear(1e-3), expected));
  EXPECT_THAT(versions, testing::ElementsAre(4, 4, 2, 4));
}

TEST(Meshes, ReplicasShareTheWritingOfOneCopy) {
  const ResumableRun one;
  const ResumableRun two;
  EXPECT_EQ(launch(meshed(one, 2, {"tensor=2"}, {"--max-steps=1"})).code, 0);
  EXPECT_EQ(launch(meshed(two, 4, {"tensor=2", "replicate=2"}, {"--max-steps=1"})).code, 0);
  EXPECT_LT(shared_bytes(two.newest()), shared_bytes(one.newest()) + 1000);
  for (const auto& file : two.newest().files) EXPECT_LT(file.bytes, shared_bytes(two.newest()) / 2);
}

TEST(Meshes, ARestartFromMemoryEndsWithTheSameBits) {
  const ResumableRun unbroken;
  const ResumableRun killed;
  std::vector<std::string> wishes{"replicate=2", "tensor=2", "sharded", "dropout"};
  const auto first = launch(meshed(unbroken, 4, wishes));
  EXPECT_EQ(count_of(first.output, "warning"), 0) << first.output;
  wishes.emplace_back("die=6");
  expect_ending(launch(meshed(killed, 4, wishes, {"--max-restarts=1", "--snapshot-percent=100"})),
                0, {"in memory, after step 6."});
  killed.expect_same_bits_as(unbroken);
}

TEST(Meshes, TheFourthFormatStillOpens) {
  const ResumableRun run;
  create_directories(run.directory());
  copy(std::filesystem::path(DDPLAUNCH_SOURCE_DIR) / "tests/fixtures/checkpoint-v4",
       run.directory(), std::filesystem::copy_options::recursive);
  const std::vector<double> expected = values_named("loss", launch(meshed(ResumableRun(), 1, {})));
  EXPECT_THAT(values_named("loss", launch(meshed(run, 1, {}))),
              Pointwise(DoubleNear(1e-5), std::vector(expected.begin() + 2, expected.end())));
}

TEST(Meshes, NodesOfUnequalSizeGetTheRightValuesOverTwoLevels) {
  const auto result = on_nodes({2, 1, 3}, [](int ranks) -> std::vector<std::string> {
    return {"--nproc", std::to_string(ranks), built("tests/on_every_rank.so"), "--mesh=2,1",
            "--gtest_filter=Collectives*:Groups*:Gradients*:TensorParallelIn.Trains*"};
  });
  expect_ending(result, 0, {"PASSED"});
  EXPECT_EQ(count_of(result.output, "slower Gloo"), 0);
}

TEST(Meshes, OneCopyOfTheGradientsCrossesTheNetwork) {
  const auto result = on_nodes({2, 2}, [](int ranks) -> std::vector<std::string> {
    return {"--nproc", std::to_string(ranks), built("tests/on_every_rank.so"), "--mesh=0,1",
            "--gtest_filter=AcrossNodes*"};
  });
  expect_ending(result, 0, {"PASSED"});
}

TEST(Meshes, SizesThatDoNotFitAreRefused) {
  expect_refusal(launch(meshed(ResumableRun(), 3, {"tensor=2"})), 2,
                 {"tensor = 2, but the job has 3 ranks"});
}

TEST(Meshes, MistakesWithParallelLayersAreNamed) {
  const auto make = [](const char* mistake, int ranks = 2) {
    return launch(scenario(ranks, {"tensor_parallel_mistake", mistake}));
  };
  expect_ending(make("own_batch"), 1, {"the input of a ParallelEmbedding of shape [7, 5] differs"});
  expect_ending(make("no_token"), 1, {"root cause: rank 1", "index out of range"});
  expect_ending(make("hook"), 1, {"an activation has a hook"});
  expect_ending(make("penalty"), 1, {"the loss differs between ranks 0 and 1"});
  expect_ending(make("leaf"), 1, {"would get only a part of it"});
  expect_ending(make("weight"), 1, {"give ctx.backward different weights"});
  expect_ending(make("drift", 4), 1, {"drifted apart", "'2.weight'", "on rank 3 from rank 1"});
  expect_ending(make("dropout"), 0, {"warning", "ctx.fork_rng()"});
}

}  // namespace
