#include "launcher/cluster/node_plan.h"

#include <gmock/gmock.h>

#include "launcher/cluster/job_spec.h"
#include "tests/support/error_from.h"

namespace ddplaunch {
namespace {

using testing::HasSubstr;

Node gpu_node() {
  return {.cores = 16, .gpus = {{"GPU-aa01"}, {"GPU-aa02"}, {"GPU-bb03"}}, .worker_has_cuda = true};
}
Node cpu_node() { return {.cores = 16, .gpus = {}, .worker_has_cuda = true}; }

NodePlan plan_for(std::vector<std::string> flags, const Node& node,
                  const Variables& environment = {}, bool runs_trainer = true) {
  flags.emplace_back("./program");
  const auto line = parse_command_line(flags, environment).value_or(CommandLine());
  return plan_node(line, runs_trainer, node, environment);
}

// What rank 1 is given on top of `environment`.
Variables added_for(const NodePlan& plan, const Variables& environment = {}) {
  return rank_variables(
      {.id = "", .line = {}, .program = {}, .plan = plan, .environment = environment}, 1, {}, "");
}

TEST(VisibleGpus, FollowCudasRules) {
  EXPECT_EQ(visible_gpus(gpu_node().gpus, std::nullopt).entries.size(), 3U);
  const std::vector<std::pair<const char*, int>> cases{
      {"", 0},      {"2", 1},   {"2, 0", 2},     {"0,1,", 2},   {"0,7,1", 1},      {"-1", 0},
      {"0,x,1", 1}, {"1,1", 0}, {"GPU-bb,0", 2}, {"GPU-aa", 0}, {"GPU-aa01,0", 0}, {"MIG-12", 1}};
  for (const auto& [list, count] : cases) {
    EXPECT_EQ(std::ssize(visible_gpus(gpu_node().gpus, list).entries), count) << list;
  }
}

TEST(NodePlan, GivesATrainerOneRankAGpu) {
  const NodePlan plan = plan_for({}, gpu_node());
  EXPECT_EQ(plan.ranks, 3);
  EXPECT_EQ(plan.settings.device, DeviceKind::kCuda);
  EXPECT_EQ(plan_for({"--nproc", "auto"}, gpu_node(), {{"CUDA_VISIBLE_DEVICES", "1,2"}}).ranks, 2);
  EXPECT_EQ(plan_for({}, gpu_node(), {}, /*runs_trainer=*/false).ranks, 1);
}

TEST(NodePlan, SelectsListedGpusAndHidesNone) {
  const NodePlan plan = plan_for({"--devices", "2,0"}, gpu_node());
  EXPECT_EQ(plan.ranks, 2);
  const Variables variables = added_for(plan);
  EXPECT_EQ(read_settings(variables).devices, (std::vector{2, 0}));
  EXPECT_FALSE(variables.contains("CUDA_VISIBLE_DEVICES"));
}

TEST(NodePlan, ShowsARankOnlyItsOwnGpusIfAsked) {
  EXPECT_EQ(added_for(plan_for({"--virtual-local-rank", "--devices", "0,2"}, gpu_node()))
                .at("CUDA_VISIBLE_DEVICES"),
            "2");
  const NodePlan pairs = plan_for({"--gpus-per-rank", "2", "--devices", "2,0,1"}, gpu_node());
  EXPECT_EQ(pairs.ranks, 1);
  EXPECT_EQ(pairs.placements.at(0).visible_gpus, "2,0");
  EXPECT_THAT(error_from([] { plan_for({"--gpus-per-rank", "4"}, gpu_node()); }),
              HasSubstr("needs 4 GPUs"));
}

TEST(NodePlan, RefusesGpusThatAreMissingOrRepeated) {
  const auto error = [](const std::vector<std::string>& flags, const std::string& visible) {
    return error_from([&] { plan_for(flags, gpu_node(), {{"CUDA_VISIBLE_DEVICES", visible}}); });
  };
  EXPECT_THAT(error({"--devices", "2"}, "1,2"), HasSubstr("here from 0 to 1"));
  EXPECT_THAT(error({"--devices", "1", "--nproc", "2"}, "1,2"), HasSubstr("--devices lists 1 GPU"));
  EXPECT_THAT(error({"--devices", "1", "--device", "cpu"}, "1,2"), HasSubstr("asks for CPUs"));
  EXPECT_THAT(error({}, "0,GPU-aa01"), HasSubstr("GPU-aa01 twice"));
  EXPECT_THAT(error({"--device", "cuda"}, ""), HasSubstr("shows 0"));
}

TEST(NodePlan, DividesTheCoresAmongTheRanks) {
  EXPECT_EQ(plan_for({}, cpu_node()).threads_per_rank, 16);
  EXPECT_EQ(plan_for({"--nproc", "3"}, cpu_node()).threads_per_rank, 5);
  EXPECT_EQ(plan_for({"--nproc", "40"}, cpu_node()).threads_per_rank, 1);
  EXPECT_EQ(plan_for({"--nproc", "auto"}, cpu_node()).ranks, 16);
}

TEST(NodePlan, KeepsTheUsersThreadCount) {
  const NodePlan plan = plan_for({"--nproc", "2"}, cpu_node());
  EXPECT_EQ(added_for(plan).at("OMP_NUM_THREADS"), "8");
  EXPECT_FALSE(added_for(plan, {{"OMP_NUM_THREADS", "3"}}).contains("OMP_NUM_THREADS"));
}

TEST(NodePlan, SaysWhatAutoChoseAndWhy) {
  EXPECT_THAT(plan_for({}, gpu_node(), {{"CUDA_VISIBLE_DEVICES", ""}}).note,
              testing::Optional(HasSubstr("CUDA_VISIBLE_DEVICES='' shows 0")));
  Node cpu_build = gpu_node();
  cpu_build.worker_has_cuda = false;
  EXPECT_THAT(plan_for({}, cpu_build).note, testing::Optional(HasSubstr("no CUDA")));
  EXPECT_THAT(plan_for({}, cpu_node()).note,
              testing::Optional(HasSubstr("CPUs: no NVIDIA driver")));
  EXPECT_THAT(plan_for({}, gpu_node(), {{"CUDA_VISIBLE_DEVICES", "1,x,2"}}).note,
              testing::Optional(testing::AllOf(HasSubstr("on 1 GPU:"), HasSubstr("'x' is none"))));
  EXPECT_EQ(plan_for({"--device", "cpu"}, gpu_node()).note, std::nullopt);
}

TEST(NodePlan, NeverFallsBackFromWhatWasAskedFor) {
  const auto error = [](const std::vector<std::string>& flags, const Node& node) {
    return error_from([&] { plan_for(flags, node); });
  };
  EXPECT_THAT(error({"--nproc", "4"}, gpu_node()), HasSubstr("has 3 GPUs"));
  EXPECT_THAT(error({"--device", "cuda"}, cpu_node()), HasSubstr("no NVIDIA driver"));
  EXPECT_THAT(error({"--nproc-per-node", "gpu"}, cpu_node()), HasSubstr("no NVIDIA driver"));
  EXPECT_THAT(error({"--backend", "nccl"}, cpu_node()), HasSubstr("no NVIDIA driver"));
  EXPECT_THAT(error({"--backend", "shm", "--device", "cuda"}, gpu_node()),
              HasSubstr("--device cpu"));
  EXPECT_EQ(plan_for({"--backend", "shm"}, gpu_node()).settings.device, DeviceKind::kCpu);
}

}  // namespace
}  // namespace ddplaunch
