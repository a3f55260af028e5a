#include <gmock/gmock.h>

#include "launcher/cluster/job_spec.h"
#include "tests/support/error_from.h"

namespace ddplaunch {
namespace {

using namespace std::chrono_literals;

CommandLine parse_flags(std::vector<std::string> flags, const Variables& environment = {}) {
  flags.emplace_back("train.py");
  return parse_command_line(flags, environment).value_or(CommandLine());
}

TEST(TorchrunFlags, ComeInBothSpellingsAndAsVariables) {
  for (const CommandLine& line :
       {parse_flags({"--nproc-per-node", "3", "--max-restarts=2", "--shutdown-timeout", "5m", "-t3",
                     "--no-python"}),
        parse_flags({"--nproc_per_node=3", "--max_restarts", "2", "--shutdown_timeout=00:05:00",
                     "--tee", "3", "--no_python"}),
        parse_flags({}, {{"PET_NPROC_PER_NODE", "3"},
                         {"PET_MAX_RESTARTS", "2"},
                         {"PET_TEE", "3"},
                         {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "300"},
                         {"PET_NO_PYTHON", "1"}})}) {
    EXPECT_EQ(line.nproc.ranks, 3);
    EXPECT_EQ(line.supervision.max_restarts, 2);
    EXPECT_EQ(line.supervision.shutdown_timeout, 5min);
    EXPECT_TRUE(line.logs.tee.has(9, kStderr) && line.no_python);
  }
}

TEST(TorchrunFlags, WinOverVariablesEvenOverBadOnes) {
  const auto line = parse_flags({"--nnodes=1:1", "--nproc_per_node", "2"},
                                {{"PET_NNODES", "4"}, {"PET_NPROC_PER_NODE", "x"}});
  EXPECT_EQ(line.nproc.ranks, 2);
}

TEST(TorchrunFlags, AnEmptyValueTakesNoOtherWord) {
  for (const char* flag : {"--rdzv-id=", "--rdzv_endpoint=", "--log-dir=", "--rdzv-conf="}) {
    const auto line = parse_flags({"--role", "x=", flag, "--nproc=2"});
    EXPECT_EQ(line.nproc.ranks, 2) << flag;
    EXPECT_EQ(line.naming.run_id, std::nullopt);
    EXPECT_EQ(parse_flags({flag}).program, "train.py") << flag;
  }
  EXPECT_THAT(parse_flags({"a.py", "--role="}).arguments,
              testing::ElementsAre("--role=", "train.py"));
  EXPECT_THAT(error_from([] { parse_flags({"--nproc=", "2"}); }), testing::HasSubstr("is '', but"));
  EXPECT_THAT(error_from([] { parse_flags({"--rdzv-id", "--nproc=2"}); }),
              testing::HasSubstr("--rdzv-id has no value"));
}

TEST(TorchrunFlags, EachKeyOfRdzvConfCountsOrIsNamed) {
  const auto with = [](const char* conf, const char* more = "--nnodes=2") {
    return parse_flags({"--master-addr=a", "--rdzv-conf", conf, more}).cluster;
  };
  EXPECT_EQ(with("is_host=True").is_node_0(), true);
  EXPECT_EQ(with("timeout=9, is_host = 0,").is_node_0(), false);
  EXPECT_THAT(with("timeout=9, is_host = 0,").warnings, testing::IsEmpty());
  EXPECT_EQ(with("timeout=9").is_node_0(), std::nullopt);
  for (const char* nodes : {"--nnodes=1", "--nnodes=2"}) {
    EXPECT_THAT(with("join_timeuot=5", nodes).warnings,
                testing::ElementsAre(testing::HasSubstr("join_timeuot in --rdzv-conf has no")));
  }
  const auto static_node =
      parse_flags({"--nnodes=2", "--master-addr=a", "--node-rank=1", "--rdzv-conf=is_host=1"});
  EXPECT_EQ(static_node.cluster.is_node_0(), false);
  EXPECT_THAT(static_node.cluster.warnings, testing::ElementsAre(testing::HasSubstr("node 1")));
}

TEST(TorchrunFlags, SetTheRendezvousEndpoint) {
  const auto naming = [](const std::vector<std::string>& flags) {
    const Naming settled = parse_flags(flags).naming;
    return settled.master_addr.value_or("-") + " " + std::to_string(settled.master_port) + " " +
           settled.run_id.value_or("-");
  };
  EXPECT_EQ(naming({"--master_addr", "[::1]", "--master_port", "29500", "--node_rank", "0"}),
            "::1 29500 -");
  EXPECT_EQ(naming({"--rdzv-endpoint", "node0:1234", "--rdzv-id", "a"}), "node0 1234 a");
  EXPECT_EQ(naming({"--rdzv-backend", "c10d", "--rdzv-endpoint", "node0:1234", "--rdzv-id", "a"}),
            "- 0 a");
  EXPECT_EQ(
      naming({"--standalone", "--master-port", "1", "--rdzv-id", "a", "--monitor-interval", "5",
              "--start_method", "fork", "--rdzv_conf", "timeout=9", "--local-addr", "x"}),
      "- 0 -");
}

TEST(TorchrunFlags, TakeSignalsAndStreamsAsPeopleTypeThem) {
  const auto line = parse_flags({"--signals-to-handle", "SIGUSR1, xcpu,14", "-r", "0:1, 2:3",
                                 "--hang-timeout", "Off", "--local_ranks_filter", "0, 2",
                                 "--duplicate-stdout-filters", "a b,c,,d"});
  EXPECT_THAT(line.supervision.stop_signals,
              testing::IsSupersetOf({SIGUSR1, SIGXCPU, SIGALRM, SIGTERM}));
  EXPECT_EQ(line.supervision.hang_timeout, 0ms);
  EXPECT_TRUE(line.logs.redirects.has(0, kStdout) && line.logs.redirects.has(2, kStderr));
  EXPECT_FALSE(line.logs.redirects.has(0, kStderr) || line.logs.redirects.has(1, kStdout));
  EXPECT_THAT(line.logs.shown_ranks, testing::ElementsAre(0, 2));
  EXPECT_THAT(line.logs.filters[kStdout], testing::ElementsAre("a b", "c,d"));
}

TEST(TorchrunFlags, ThatCannotWorkAreRefusedByName) {
  const std::vector<std::pair<std::vector<std::string>, const char*>> cases{
      {{"--run_path"}, "--run-path works only inside torchrun"},
      {{"--logs-specs", "mine"}, "--logs-specs works only"},
      {{"--rdzv-backend", "consul"}, "--rdzv-backend is 'consul'"},
      {{"--nnodes=2", "--rdzv-backend=etcd", "--rdzv-endpoint=a"}, "the job has no id"},
      {{"--nnodes=2", "--rdzv-endpoint=https://a:2379"}, "ddplaunch has no TLS"},
      {{"--snapshot-percent", "101"}, "--snapshot-percent"},
      {{"--nnodes", "2"}, "--nnodes is 2, but nothing says where"},
      {{"-m", "--no-python"}, "--module needs Python"},
      {{"--tee", "4"}, "1 is stdout"},
      {{"--signals-to-handle", "kill"}, "SIGKILL, which cannot"},
      {{"--signals-to-handle", "SIGFOO"}, "'SIGFOO', which is not a signal"}};
  for (const auto& [flags, message] : cases) {
    EXPECT_THAT(error_from([&] { parse_flags(flags); }), testing::HasSubstr(message));
  }
}

}  // namespace
}  // namespace ddplaunch
