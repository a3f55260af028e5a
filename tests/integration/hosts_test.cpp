// Jobs on hosts that are network namespaces, joined by veth.

#include <fmt/format.h>

#include <csignal>

#include "tests/integration/nodes.h"
#include "tests/support/private_network.h"

namespace {

class Hosts : public PrivateNetwork {
 protected:
  void SetUp() override {
    PrivateNetwork::SetUp();
    if (is_ready()) add_hosts(3);
  }

  static Job start(int host, const Words& arguments) {
    return Job(on_host(host, ddplaunch_with(arguments)));
  }

  ResumableRun run_;
};

TEST_F(Hosts, MeetByIpv4Ipv6OrNameAndListenOnlyThere) {
  for (const auto& [endpoint, prefix] :
       std::map<std::string, std::string>{{"10.9.0.11", "10.9.0.1"},
                                          {"[fd09::11]:4000", "[fd09::1"},
                                          {"fd09::11", "[fd09::1"},
                                          {" Host1:4001", "10.9.0.1"}}) {
    const Words arguments =
        run_.arguments(1, {"epochs=99999999"}, {"--nnodes=2", "--rdzv-endpoint", endpoint});
    Job caller = start(0, arguments);
    Job named = start(1, arguments);
    caller.await("rank 1 is process");
    for (const int host : {0, 1}) {
      const std::string sockets = run(on_host(host, {"ss", "-Hltn"}));
      EXPECT_GE(count_of(sockets, "\n"), host == 1 ? 3 : 1)
          << sockets;  // The launcher, the store, Gloo.
      EXPECT_EQ(count_of(sockets, fmt::format(" {}{}", prefix, host)), count_of(sockets, "\n"))
          << sockets;
    }
    caller.signal(SIGTERM);
    expect_both(caller, named, 75, {"with its state saved"});
  }
}

TEST_F(Hosts, TheAddressThatWasGivenIsTheOneAdvertised) {
  const auto node = [](const char* rank) {
    return shell_ranks(1, "echo at $MASTER_ADDR; [ $RANK = 0 ]",
                       {"--nnodes=2", "--master-addr=host0", "--node-rank", rank});
  };
  Job second = start(2, node("1"));
  Job first = start(0, node("0"));
  expect_both(first, second, 1, {"root cause: rank 1 on host2"});
  expect_refusal(start(1, node("0")).finish(), 2,
                 {"this is node 0, but host1 cannot listen on 10.9.0.10:29500"});
  start(0, {"--nnodes=2", "--master-addr=misnamed", "true"})
      .await("listens on 127.0.1.1 for misnamed");
  start(0, {"--nnodes=2", "--master-addr=unknown.invalid", "true"})
      .await("that name has no address");
  Job named(on_host(0, ddplaunch_with(shell_ranks(1, "echo at $MASTER_ADDR",
                                                  {"--nnodes=1:2", "--master-addr=host0",
                                                   "--rdzv-conf=last_call_timeout=0"}))));
  expect_refusal(named.finish(), 0, {"at host0"});
}

TEST_F(Hosts, InAPodNodeZeroWaitsUntilItsNameLeadsToIt) {
  const auto start_pod = [](const char* timeout) {
    const Words flags{"--nnodes=1:2",          "--node-rank=0",
                      "--master-addr=train-0", "--rdzv-conf=last_call_timeout=0",
                      "--join-timeout",        timeout};
    return Job(on_host(1, ddplaunch_with(shell_ranks(1, "echo trained", flags))),
               {{"KUBERNETES_SERVICE_HOST", "localhost"}});
  };
  name_hosts("10.9.0.10 train-0\n");
  expect_refusal(start_pod("300ms").finish(), 2, {"host1 cannot listen on 10.9.0.10:29500"});
  Job pod = start_pod("2m");
  pod.await("cannot listen on 10.9.0.10:29500");
  scratch_.write("hosts", "10.9.0.11 train-0\n");
  expect_refusal(pod.finish(), 0, {"trained"});
}

TEST_F(Hosts, ASilentNodeEndsAJobThatNeedsIt) {
  const Words arguments = scenario(1, {"exchange_for_ever"},
                                   {"--nnodes=2", "--master-addr=host0", "--heartbeat-timeout=3s"});
  Job first = start(0, arguments);
  Job second = start(1, arguments);
  second.await("running");
  cut_off(1);
  expect_ending(first.finish(), 125,
                {"node 1 on host1, with rank 1, was lost: it has been silent for 3s"});
  expect_ending(second.finish(), 125, {"node 0 at host0 was lost: it has been silent"});
}

TEST_F(Hosts, TheRestGoOnAndTheNodeThatWasCutOffWritesNothing) {
  const Words arguments =
      run_.arguments(1, {"epochs=99999999", "every=20", "keep=1"},
                     {"--nnodes=2:3", "--master-addr=host0", "--heartbeat-timeout=3s",
                      "--rdzv-conf=last_call_timeout=600"});
  Job first = start(0, arguments);
  Job second = start(1, arguments);
  Job third = start(2, arguments);
  const auto stale_rank =
      static_cast<pid_t>(number_after(third.await("is process "), "is process "));
  first.await("saved /");
  // At worst its launcher is frozen too, so that nothing ends its rank.
  const pid_t daemon = parent_of(stale_rank);
  ASSERT_GT(daemon, 1);
  kill(daemon, SIGSTOP);
  cut_off(2);
  first.await("going on with 2 nodes");
  first.await("at a world size of 3");

  reconnect(2);
  kill(stale_rank, SIGUSR1);
  kill(daemon, SIGCONT);
  expect_ending(third.finish(), 125, {"node 0 at host0 was lost"});
  first.signal(SIGTERM);
  expect_both(first, second, 75, {"on host2, with rank"});
  EXPECT_EQ(run_.newest().world_size, 2);
  EXPECT_EQ(run_.inspect().code, 0);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(run_.directory()), {}),
            2);  // And the lock.
}

}  // namespace
