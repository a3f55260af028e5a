// Several launchers as one job, on loopback.

#include <fmt/format.h>

#include <boost/json/parse.hpp>
#include <csignal>

#include "tests/integration/nodes.h"

namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

constexpr const char* kForEver = "epochs=99999999";
constexpr const char* kPrintPlace =
    "echo = $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE "
    "$MASTER_ADDR";

TEST(SeveralNodes, StartInAnyOrderWithAnyNumbersOfRanksAndSayWhoIsMissing) {
  const Launchers nodes("4", {"--master-addr", "localhost", "-t1", "--log-line-prefix-template",
                              "${rank}.${local_rank}"});
  const ScratchDir logs;
  const auto start = [&](int node, int ranks) {
    return nodes.start(node, shell_ranks(ranks, kPrintPlace, {"--log-dir", logs.path()}));
  };
  Job last = start(3, 2);
  last.await(fmt::format("waiting for node 0 at localhost:{}: Connection refused", nodes.port()));
  Job first = start(0, 1);
  last.await("2 of 4 nodes have joined. Missing: node 1, node 2.");
  Job third = start(2, 3);
  Job second = start(1, 1);
  expect_ending(first.finish(), 0, {"= 0/7 0/1 0/4 localhost"});
  expect_ending(second.finish(), 0, {"= 1/7 0/1 1/4 localhost"});
  expect_ending(third.finish(), 0, {"= 2/7 0/3 2/4", "4.2= 4/7 2/3 2/4"});
  expect_ending(last.finish(), 0, {"= 6/7 1/2 3/4 localhost"});
}

TEST(SeveralNodes, GetTheirRanksOnArrivalAndTrainAsOneNodeWould) {
  const ResumableRun alone;
  const ResumableRun spread;
  alone.launch(3, {}, {"--backend", "gloo"});
  const std::vector<std::string> flags{
      "--nnodes=2", "--rdzv-backend=c10d", "--node-rank=0", "--backend=gloo",
      fmt::format("--rdzv-endpoint=127.0.0.1:{}", ddplaunch::listen_on_loopback(0).port)};
  Job first(ddplaunch_with(spread.arguments(2, {}, flags)));
  Job second(ddplaunch_with(spread.arguments(1, {}, flags)));
  expect_both(first, second, 0, {"is process"});
  spread.expect_same_bits_as(alone);
}

TEST(SeveralNodes, TakeKubeflowsVariablesForAPythonScript) {
  const std::string port = std::to_string(ddplaunch::listen_on_loopback(0).port);
  const auto pod = [&](const std::string& rank) {
    return Job(ddplaunch_with({"--max-restarts=1",
                               DDPLAUNCH_SOURCE_DIR "/tests/integration/ddp_script.py", "1"}),
               {{"PET_NNODES", "2"},
                {"PET_NODE_RANK", rank},
                {"PET_NPROC_PER_NODE", "1"},
                {"PET_MASTER_ADDR", "localhost"},
                {"PET_MASTER_PORT", port},
                {"MASTER_PORT", port},
                {"RANK", rank},
                {"WORLD_SIZE", "2"},
                {"PYTHON_EXEC", DDPLAUNCH_PEER_PYTHON},
                {"PYTHONDONTWRITEBYTECODE", "1"},
                {"GLOO_SOCKET_IFNAME", "lo"}});
  };
  Job master = pod("0");
  Job worker = pod("1");
  expect_both(master, worker, 0,
              {"root cause: rank 1", "the batch is bad", "attempt 1 gradient 0.5"});
}

TEST(SeveralNodes, ThatCannotBeOneJobFailAtOnceAndByName) {
  {
    const Launchers nodes("3");
    Job first = nodes.start(0, {"true"});
    Job second = nodes.start(1, {"true"});
    Job twin = nodes.start(1, {"true"});
    expect_both(second, twin, 2, {"both have --node-rank 1"});
    expect_refusal(first.finish(), 2, {"both have --node-rank 1"});
  }
  const Launchers nodes("2");
  Job first = nodes.start(0, scenario(1, {"print_place"}, {"--max-restarts", "1"}));
  Job second = nodes.start(1, scenario(1, {"print_place"}, {"--backend", "gloo"}));
  expect_both(first, second, 2, {"--backend is gloo on", "and auto on", "--max-restarts is 0 on"});

  const auto taken = ddplaunch::listen_on_loopback(nodes.port());
  for (const int node : {0, -1}) {
    expect_refusal(nodes.start(node, {"true"}).finish(), 125,
                   {fmt::format("127.0.0.1:{} is in use", nodes.port())});
  }
}

TEST(SeveralNodes, DoNotWaitForEverOrWhenToldToStop) {
  const Launchers nodes("3", {"--join-timeout", "3s"});
  Job second = nodes.start(1, {"true"});
  Job first = nodes.start(0, {"true"});
  expect_both(first, second, 124, {"after 3s, only 2 of 3 nodes have joined. Missing: node 2."});
  expect_refusal(nodes.start(1, {"--join-timeout", "1ms", "true"}).finish(), 124,
                 {"node 0 at 127.0.0.1", "was not found"});

  const Launchers patient("3");
  Job leader = patient.start(0, {"true"});
  Job leaver = patient.start(1, {"true"});
  leaver.await("2 of 3");
  leaver.signal(SIGINT);
  EXPECT_EQ(leaver.finish().code, 128 + SIGINT);
  leader.signal(SIGTERM);
  EXPECT_EQ(leader.finish().code, 128 + SIGTERM);
}

TEST(SeveralNodes, EndWithTheSameCodeAndRootCause) {
  struct Case {
    std::vector<std::string> scenario;
    std::vector<std::string> flags;
    int code;
    std::vector<std::string> parts;
  };
  for (const Case& test :
       std::vector<Case>{{{"last_rank_ends", "segfault"},
                          {},
                          128 + SIGSEGV,
                          {"root cause: rank 2 on", "died of SIGSEGV", "write_through"}},
                         {{"last_rank_ends", "7"}, {}, 7, {"root cause: rank 2 on"}},
                         {{"last_rank_ends", "stuck"},
                          {"--hang-timeout", "4s"},
                          124,
                          {"root cause: rank 2 on", "is stuck after barrier", "wait_for_nothing"}},
                         {{"last_rank_ends", "stuck"},
                          {"--collective-timeout", "4s"},
                          1,
                          {"root cause: rank 2 on", "did not answer"}},
                         {{"last_rank_ends", "0"}, {}, 1, {"rank 2 is in the end of the job"}},
                         {{"last_rank_reduces_otherwise"},
                          {},
                          1,
                          {"two nodes have made different collective calls"}},
                         {{"fail_until_attempt", "1", "crash"},
                          {"--max-restarts", "1"},
                          0,
                          {"root cause: rank 2", "restarting: 1 of", "attempt 1 sum 3"}}}) {
    const Launchers nodes("2", test.flags);
    Job first = nodes.start(0, scenario(2, test.scenario));
    Job second = nodes.start(1, scenario(1, test.scenario));
    expect_both(first, second, test.code, test.parts);
  }
}

TEST(SeveralNodes, OneThatCannotStartItsRanksEndsTheJob) {
  const ScratchDir dir;
  const std::string script = dir.write("bad", "#!/no/such/shell\n");
  std::filesystem::permissions(script, std::filesystem::perms::owner_all);
  const Launchers nodes("2");
  Job first = nodes.start(0, shell_ranks(1, "exec sleep 600"));
  Job second = nodes.start(1, {script});
  expect_both(first, second, 126, {"on " + ddplaunch::host_name() + ", cannot run"});
}

TEST(SeveralNodes, AnswerForTheWholeJobAndStopAsOne) {
  const ResumableRun run;
  const ScratchDir state;
  const ddplaunch::Variables on_second{{"DDPLAUNCH_STATE_DIR", state.path()}};
  const auto ask = [&](std::vector<std::string> words) {
    words.insert(words.begin(), built("bin/ddplaunch"));
    return Job(words, on_second).finish().output;
  };
  const Launchers nodes("2");
  Job second = nodes.start(1, run.arguments(1, {kForEver}), on_second);
  second.await("waiting for node 0");
  EXPECT_THAT(ask({"status"}), HasSubstr("waiting"));
  Job first = nodes.start(0, run.arguments(2, {kForEver}));
  second.await("is process");

  const auto ranks = boost::json::parse(ask({"status", "--json"})).at("ranks").as_array();
  ASSERT_EQ(ranks.size(), 3);
  EXPECT_EQ(ranks[1].at("pid"), number_after(first.await("is process", 2), "rank 1 is process "));
  EXPECT_EQ(count_of(ask({"stacks"}), ", at step "), 3);
  const long saved = number_after(ask({"checkpoint"}), "has saved step ");
  EXPECT_EQ(saved, run.newest().step);
  ask({"stop"});
  expect_both(first, second, 75, {"stopped by SIGTERM, with its state saved"});
  EXPECT_GT(run.newest().step, saved);
}

TEST(SeveralNodes, AreCheckedTogether) {
  const std::string port = std::to_string(ddplaunch::listen_on_loopback(0).port);
  const auto check = [&](const char* ranks) {
    return Job({built("bin/ddplaunch"), "check", "--device=cpu", "--nnodes=2",
                "--rdzv-endpoint=localhost:" + port, "--nproc", ranks});
  };
  Job first = check("1");
  Job second = check("2");
  expect_both(first, second, 0, {"3 ranks over gloo", "rank 2  "});
}

TEST(LostNode, IsTheRootCauseHoweverItDies) {
  for (const bool kills_the_daemon : {false, true}) {
    const Launchers nodes("3", {"--heartbeat-timeout", "1h"});
    const auto ranks = shell_ranks(2, "echo ready under $PPID; exec sleep 600");
    Job first = nodes.start(0, ranks);
    Job second = nodes.start(1, ranks);
    Job third = nodes.start(2, ranks);
    const long daemon = number_after(second.await("ready", 2), "ready under");
    kill(kills_the_daemon ? static_cast<pid_t>(daemon) : second.pid(), SIGKILL);
    expect_both(first, third, 125,
                {"root cause: node 1 on", "with ranks 2-3, was lost: its launcher has ended"});
    second.finish();
  }
}

TEST(LostNode, ThatLeadsTwoEndsEvenAnElasticJob) {
  const ResumableRun run;
  const Launchers nodes("1:2", {"--max-restarts", "3", "--heartbeat-timeout", "1h", "--rdzv-conf",
                                "last_call_timeout=600"});
  Job first = nodes.start(0, run.arguments(1, {kForEver}));
  Job second = nodes.start(1, run.arguments(1, {kForEver}));
  second.await("is process");
  first.signal(SIGKILL);
  expect_ending(second.finish(), 125,
                {"root cause: node 0 at 127.0.0.1 was lost", "With a third node"});
  first.finish();
}

TEST(LostNode, IsWaitedForByAJobThatMayRestart) {
  const ResumableRun run;
  const ResumableRun unbroken;
  unbroken.launch(2);
  const Launchers nodes("2", {"--max-restarts", "1", "--snapshot-percent", "0"});
  Job first = nodes.start(0, run.arguments(1, {"every=5"}));
  Job second = nodes.start(1, run.arguments(1, {"every=5", "stick=12"}));
  second.await("stuck");
  first.await("step-00000010");
  second.signal(SIGKILL);
  first.await("Missing: node 1.");
  Job replacement = nodes.start(1, run.arguments(1, {"every=5"}));
  expect_ending(first.finish(), 0,
                {"root cause: node 1", "restarting: 1 of at most 1", "after step 10."});
  EXPECT_EQ(replacement.finish().code, 0);
  run.expect_same_bits_as(unbroken);
}

TEST(Elastic, TakesANodeInWithNoStepLostAndGoesOnWithoutOne) {
  const ResumableRun run;
  const Launchers nodes("1:3", {"--rdzv-conf", "last_call_timeout = 0"});
  Job first = nodes.start(-1, run.arguments(1, {kForEver}));
  first.await("is process");
  Job second = nodes.start(-1, run.arguments(2, {kForEver}));
  second.await("is process", 2);
  const std::string grown = first.await("at a world size of 1");
  EXPECT_THAT(grown, ContainsRegex("has arrived.*going on with 2 nodes"));
  EXPECT_EQ(number_after(grown, "stopped after "), number_after(grown, ", after step "));

  first.signal(SIGUSR1);
  first.await("saved /", 2);
  const std::int64_t step = run.newest().step;
  second.signal(SIGKILL);
  EXPECT_THAT(first.await("at a world size of 3"),
              ContainsRegex(fmt::format(
                  "ranks 1-2, was lost.*going on with 1 node.*after step {} at", step)));
  first.signal(SIGTERM);
  EXPECT_EQ(first.finish().code, 75);
}

TEST(Elastic, RestartsAnotherProgramForANewNodeAndRefusesOneTooMany) {
  const Launchers nodes("1:2", {"--rdzv-conf", "last_call_timeout=0"});
  const auto ranks = shell_ranks(1, "echo one of $WORLD_SIZE; exec sleep 600");
  Job first = nodes.start(-1, ranks);
  first.await("one of 1");
  Job second = nodes.start(-1, ranks);
  first.await("one of 2");
  expect_refusal(nodes.start(-1, ranks).finish(), 2, {"one too many"});
  first.signal(SIGTERM);
  expect_both(first, second, 128 + SIGTERM, {"one of 2", "stopped by SIGTERM"});
}

TEST(Nodes, TheHostOfRdzvConfIsNodeZeroThoughItComesLast) {
  const Launchers nodes("2");
  const auto start = [&](const std::string& is_host) {
    return nodes.start(-1, {"--rdzv-conf", "is_host=" + is_host, "sh", "-c", "echo rank $RANK"});
  };
  Job early = start("0");
  early.await("waiting for node 0");
  expect_ending(start("1").finish(), 0, {"rank 0"});
  expect_ending(early.finish(), 0, {"rank 1"});
}

}  // namespace
