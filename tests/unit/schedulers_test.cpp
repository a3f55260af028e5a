// What workers and launchers make of the variables of Slurm, MPI and Horovod.

#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include "common/network.h"
#include "common/rank_sources.h"
#include "common/slurm.h"
#include "launcher/cluster/node_plan.h"
#include "tests/support/error_from.h"

namespace ddplaunch {
namespace {

using testing::HasSubstr;

Variables joined(Variables first, const Variables& second) {
  first.insert(second.begin(), second.end());
  return first;
}

Variables of_srun(const Variables& changes = {}) {
  return joined(changes, {{"SLURM_JOB_ID", "7"},
                          {"SLURM_STEP_ID", "0"},
                          {"SLURM_STEP_NUM_TASKS", "5"},
                          {"SLURM_STEP_NODELIST", "gpu[08-10]"},
                          {"SLURM_STEP_TASKS_PER_NODE", "2(x2),1"},
                          {"SLURM_PROCID", "3"},
                          {"SLURM_NODEID", "1"},
                          {"SLURM_LOCALID", "1"}});
}

Variables of_mpirun() {
  return {{"OMPI_COMM_WORLD_RANK", "2"},
          {"OMPI_COMM_WORLD_SIZE", "4"},
          {"OMPI_COMM_WORLD_LOCAL_RANK", "2"},
          {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"},
          {"PMIX_NAMESPACE", "123"}};
}

std::string place_from(const Variables& variables, std::vector<Variables> ancestors = {}) {
  const RankInfo info = read_rank_info(variables, [&, next = 0U]() mutable {
    return next < ancestors.size() ? std::optional(ancestors[next++]) : std::nullopt;
  });
  return fmt::format("{}/{} {}/{} {}", info.rank, info.world_size, info.local_rank,
                     info.local_world_size, info.master_addr);
}

CommandLine line_under(const Variables& variables, std::vector<std::string> flags = {}) {
  flags.emplace_back("train.so");
  return parse_command_line(flags, variables).value_or(CommandLine());
}

TEST(HostList, IsExpandedAsSlurmDoes) {
  EXPECT_THAT(expand_host_list("login,gpu[008-010,7],r[1-2]n[9-10]-ib"),
              testing::ElementsAre("login", "gpu008", "gpu009", "gpu010", "gpu7", "r1n9-ib",
                                   "r1n10-ib", "r2n9-ib", "r2n10-ib"));
  for (const char* bad :
       {"", "a[", "a]", "a[]", "a[3-1]", "a[x]", "a[1-999999999]", "a[1-999]b[1-999]"}) {
    EXPECT_THAT(error_from([&] { expand_host_list(bad); }), HasSubstr("SLURM_STEP_NODELIST"))
        << bad;
  }
}

TEST(RankSources, EachLaunchersVariablesGiveAPlace) {
  EXPECT_EQ(place_from(of_srun()), "3/5 1/2 gpu08");
  EXPECT_EQ(place_from(of_mpirun()), "2/4 2/4 127.0.0.1");
  EXPECT_EQ(place_from({{"PMI_RANK", "3"},
                        {"PMI_SIZE", "4"},
                        {"MPI_LOCALRANKID", "1"},
                        {"MPI_LOCALNRANKS", "2"},
                        {"MASTER_ADDR", "a"}}),
            "3/4 1/2 a");
  EXPECT_EQ(place_from({{"HOROVOD_RANK", "1"},
                        {"HOROVOD_SIZE", "2"},
                        {"HOROVOD_LOCAL_RANK", "1"},
                        {"HOROVOD_LOCAL_SIZE", "2"}}),
            "1/2 1/2 127.0.0.1");
  // A batch script.
  EXPECT_EQ(place_from({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}}), "0/1 0/1 ");
}

TEST(UnderSlurm, OnlyWhatIsTypedInTheShellOfPtyRunsAlone) {
  const Variables first = of_srun({{"SLURM_PTY_PORT", "1"}, {"SLURM_PROCID", "0"}});
  EXPECT_FALSE(find_slurm_task(first, /*is_from_a_shell=*/true));
  EXPECT_THAT(doubt_about_slurm(first).value_or(""), HasSubstr("--pty has started 5 tasks"));
  EXPECT_TRUE(find_slurm_task(first, /*is_from_a_shell=*/false));
  EXPECT_TRUE(find_slurm_task(of_srun({{"SLURM_PTY_PORT", "1"}}), /*is_from_a_shell=*/true));
}

TEST(UnderSlurm, ATaskThatRunsAloneAgainstItsCountsSaysSo) {
  const auto warnings = [](const Variables& variables, const char* flag = "--nproc=1") {
    return fmt::to_string(fmt::join(line_under(variables, {flag}).cluster.warnings, "\n"));
  };
  const Variables one_task = of_srun({{"SLURM_STEP_NUM_TASKS", "1"}});
  EXPECT_THAT(warnings(one_task), HasSubstr("SLURM_PROCID is 3, but SLURM_STEP_NUM_TASKS is 1"));
  EXPECT_THAT(warnings({{"SLURM_STEP_TASKS_PER_NODE", "2"}}), HasSubstr("NUM_TASKS is not set"));
  EXPECT_EQ(warnings(one_task, "--standalone"), "");
  EXPECT_EQ(warnings({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}}), "");
}

TEST(RankSources, WhatIsMissingOrContradictoryIsNamed) {
  const auto refusal = [](const Variables& variables) {
    return error_from([&] { read_rank_info(variables); });
  };
  EXPECT_THAT(refusal(joined({{"OMPI_COMM_WORLD_SIZE", "8"}}, of_mpirun())),
              HasSubstr("mpirun -x MASTER_ADDR"));
  EXPECT_THAT(refusal({{"PMI_RANK", "0"}, {"PMI_SIZE", "4"}}),
              HasSubstr("MPI_LOCALRANKID is not set"));
  EXPECT_THAT(refusal(of_srun({{"SLURM_STEP_NUM_TASKS", "6"}})),
              HasSubstr("is '2(x2),1', but SLURM_STEP_NUM_TASKS is 6"));
}

TEST(RankSources, TheSetThatWasAddedLastWins) {
  const Variables both = joined(of_srun(), of_mpirun());
  EXPECT_EQ(place_from(both, {both, of_srun()}), "2/4 2/4 127.0.0.1");
  EXPECT_EQ(place_from(both, {both, of_mpirun()}), "3/5 1/2 gpu08");
  const Variables with_pmi = of_srun({{"PMI_RANK", "3"}, {"PMI_SIZE", "5"}});
  EXPECT_EQ(place_from(with_pmi, {{}}), "3/5 1/2 gpu08");
}

TEST(RankSources, EachJobAndStepHasAPortOfItsOwnUnlessOneIsSet) {
  const auto port = [](const Variables& changes) {
    return read_rank_info(of_srun(changes)).master_port;
  };
  EXPECT_EQ(port({}), port({{"SLURM_PROCID", "1"}}));
  EXPECT_NE(port({}), port({{"SLURM_JOB_ID", "8"}}));
  EXPECT_NE(port({}), port({{"SLURM_STEP_ID", "1"}}));
  EXPECT_EQ(port({{"MASTER_PORT", "1234"}}), 1234);
}

TEST(UnderSlurm, FlagsWinAndOneNodeIsStillOneNode) {
  const ClusterOptions own = line_under(of_srun()).cluster;
  EXPECT_EQ(std::tie(own.max_nodes, own.node_rank, own.endpoints.at(0).host, own.job),
            std::tuple(5, 3, "gpu08", "slurm-7.0"));
  const ClusterOptions given =
      line_under(of_srun(), {"--nnodes=2:6", "--rdzv-endpoint=head", "--rdzv-id=a"}).cluster;
  EXPECT_EQ(std::tie(given.min_nodes, given.node_rank, given.endpoints.at(0).host,
                     given.endpoints[0].ports[0], given.job),
            std::tuple(2, std::nullopt, "head", 29400, "a"));
  const ClusterOptions one = line_under(of_srun(), {"--nnodes=1"}).cluster;
  EXPECT_FALSE(one.spans_nodes());
  EXPECT_THAT(one.warnings.at(0), HasSubstr("--nnodes is 1, but srun has started 5"));
  EXPECT_THAT(error_from([] { line_under({}, {"--nnodes=2", "--node-rank=2"}); }),
              HasSubstr("--node-rank is 2, but --nnodes is 2"));
}

TEST(UnderSlurm, LaunchersOnOneHostTakeAGpuEach) {
  const auto device = [](const Variables& visible) {
    const Node node{.cores = 8, .gpus = {{"GPU-a"}, {"GPU-b"}, {"GPU-c"}}, .worker_has_cuda = true};
    return plan_node(line_under(of_srun()), /*runs_trainer=*/true, node, visible)
        .placements.at(0)
        .device;
  };
  EXPECT_EQ(device({}), "cuda:1");
  EXPECT_EQ(device({{"CUDA_VISIBLE_DEVICES", "2"}}), "cuda:0");
}

}  // namespace
}  // namespace ddplaunch
