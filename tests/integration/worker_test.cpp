// How a worker starts, what it looks like while it runs, and how it ends.

#include <gmock/gmock.h>

#include <csignal>

#include "common/cores.h"
#include "common/network.h"
#include "tests/integration/scenario_job.h"

namespace {

using testing::HasSubstr;

TEST(Worker, RunsAloneAsAWorldOfOne) {
  const auto trainer = built("tests/scenarios.so");
  const auto result = Job({built("bin/ddplaunch-worker"), trainer, "print_place", "a b"},
                          {{"DDPLAUNCH_DEVICE", "cpu"}})
                          .finish();
  EXPECT_EQ(result.code, 0);
  EXPECT_EQ(result.output, "rank 0 of 1 on cpu with " + std::to_string(ddplaunch::usable_cores()) +
                               " threads: [" + trainer + "] [print_place] [a b] sum 1\n");
}

TEST(Worker, JoinsAJobThatVariablesDescribe) {
  const auto port = ddplaunch::listen_on_loopback(0).port;
  const auto start = [&](int rank) {
    return Job({built("bin/ddplaunch-worker"), built("tests/scenarios.so"), "print_place"},
               task_of_two(rank, port));
  };
  Job first = start(0);
  Job second = start(1);
  expect_refusal(first.finish(), 0, {"rank 0 of 2", "sum 2"});
  expect_refusal(second.finish(), 0, {"rank 1 of 2", "sum 2"});
}

// torchrun's nodes can count their restarts differently, and its store has the old attempts' keys.
TEST(Worker, MeetsOthersInAStoreThatOutlivesThem) {
  const std::string port = std::to_string(ddplaunch::listen_on_loopback(0).port);
  Job store({DDPLAUNCH_PEER_PYTHON, "-uc",
             "import signal, socket, sys, torch.distributed as d; port = int(sys.argv[1]); "
             "fd = socket.create_server(('127.0.0.1', port)).detach(); "
             "s = d.TCPStore('127.0.0.1', port, is_master=True, master_listen_fd=fd); "
             "print('serving'); signal.pause()",
             port});
  store.await("serving");
  for (const char* restarts_of_rank_1 : {"0", "1", "0"}) {
    const auto start = [&](int rank, const char* restarts) {
      auto variables = task_of_two(rank, std::stoi(port));
      variables.insert(
          {{"TORCHELASTIC_USE_AGENT_STORE", "True"}, {"TORCHELASTIC_RESTART_COUNT", restarts}});
      return Job({built("bin/ddplaunch-worker"), built("tests/scenarios.so"), "print_place"},
                 variables);
    };
    Job first = start(0, "0");
    Job second = start(1, restarts_of_rank_1);
    expect_refusal(first.finish(), 0, {"sum 2"});
    expect_refusal(second.finish(), 0, {"sum 2"});
  }
}

// With no launcher the ranks share no board, and the shared-memory backend has to notice.
TEST(Worker, WithNoLauncherStillNamesRanksThatAreOutOfStep) {
  for (const auto& [name, how, message] : std::vector<std::array<std::string, 3>>{
           {"calls_differ", "size", "rank 0 is in all_reduce (sum) of 5 x Float and rank 1 is in"},
           {"last_rank_ends", "0", "rank 1 has ended"}}) {
    const auto port = ddplaunch::listen_on_loopback(0).port;
    const auto start = [&](int rank) {
      return Job({built("bin/ddplaunch-worker"), built("tests/scenarios.so"), name, how},
                 task_of_two(rank, port));
    };
    Job first = start(0);
    const Job second = start(1);
    expect_refusal(first.finish(), 1, {message});
  }
}

TEST(Worker, JobsOnOneHostDoNotCollide) {
  Job other(ddplaunch_with(scenario(2, {"exchange_for_ever"})));
  other.await("running", 2);
  const auto result = launch(scenario(3, {"print_place"}));
  EXPECT_EQ(result.code, 0);
  EXPECT_EQ(count_of(result.output, "sum 3"), 3) << result.output;
}

TEST(Worker, ListensOnLoopbackOnly) {
  const auto output = launch(scenario(2, {"print_listening_addresses"})).output;
  EXPECT_GE(count_of(output, "listening on 127.0.0.1\n"), 3) << output;  // The store and two Gloos.
  EXPECT_EQ(count_of(output, "listening on 127.0.0.1\n"), count_of(output, "\n")) << output;
}

TEST(Worker, ReusesFreedMemoryUnlessToldOtherwise) {
  const auto faults = [](const ddplaunch::Variables& variables) {
    return std::stol(launch(scenario(1, {"print_page_faults_of_reused_memory"}), variables).output);
  };
  EXPECT_LT(5 * faults({}), faults({{"MALLOC_MMAP_MAX_", "65536"}}));
}

TEST(Worker, PrintsTheMeansOfWhatWasLogged) {
  EXPECT_EQ(launch(scenario(2, {"log_metrics"}, {"--log-every", "2"})).output,
            "step 2  all 6.5  last only 1.5  loss 4\n"
            "step 4  all 8.5  last only 3.5  loss 4\n"
            "step 5  all 10  last only 5  loss 4\n");
}

TEST(Worker, LeavesEachLossOfAnEmptySliceOutOfTheMeans) {
  EXPECT_EQ(launch(scenario(2, {"log_two_losses"})).output, "step 0  first 1  second 2\n");
}

struct Endings : testing::TestWithParam<const char*> {
  static JobResult when_last_rank(const std::string& how, const std::string& timeout = "30m") {
    return launch(scenario(3, {"last_rank_ends", how},
                           {"--backend", GetParam(), "--collective-timeout", timeout}));
  }
};
INSTANTIATE_TEST_SUITE_P(On, Endings, testing::Values("shm", "gloo"),
                         [](const auto& test) { return std::string(test.param); });

TEST_P(Endings, TheFailingRankIsBlamedAndNotThoseThatWaitForIt) {
  for (const auto& [how, code, cause] : std::vector<std::tuple<std::string, int, std::string>>{
           {"7", 7, "exited with code 7: the trainer returned 7."},
           {"throw", 1, "exited with code 1: the disk is full"},
           {"exit", 9, "exited with code 9."},
           {"segfault", 128 + SIGSEGV, "died of SIGSEGV."}}) {
    const auto result = when_last_rank(how);
    EXPECT_EQ(result.code, code);
    EXPECT_THAT(result.output,
                HasSubstr("root cause: rank 2 on " + ddplaunch::host_name() + " " + cause));
  }
}

TEST_P(Endings, AFailureNeverLooksLikeSuccessOrAStop) {
  EXPECT_EQ(when_last_rank("256").code, 1);
  EXPECT_EQ(when_last_rank("75").code, 1);
  EXPECT_EQ(when_last_rank("-1").code, 255);
}

TEST_P(Endings, AStuckRankTimesOut) {
  const auto result = when_last_rank("stuck", "3s");
  expect_refusal(result, 1, {"root cause: rank 2 on", "did not answer", "stuck"});
  if (GetParam() == std::string("shm")) {
    EXPECT_THAT(result.output, HasSubstr("timed out after 3 s waiting for rank 2 in ctx.sum"));
  }
}

TEST_P(Endings, OneRankMayWorkOnAfterTheOthersHaveFinished) {
  const auto result = launch(scenario(2, {"last_rank_works_on_alone", "others_finish"},
                                      {"--backend", GetParam(), "--collective-timeout", "3s"}));
  EXPECT_EQ(result.code, 0);
  EXPECT_EQ(result.output, "step 0  score 3\n");
}

TEST_P(Endings, ARankMayCallExit) {
  for (const char* rank : {"0", "1"}) {
    const auto result =
        launch(scenario(2, {"one_rank_calls_exit", rank}, {"--backend", GetParam()}));
    EXPECT_EQ(result.code, 0) << result.output;
  }
}

}  // namespace
