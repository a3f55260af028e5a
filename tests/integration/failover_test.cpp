// Jobs that lose their leader, on hosts that are network namespaces.

#include <fmt/format.h>

#include <csignal>
#include <list>

#include "common/files.h"
#include "tests/integration/nodes.h"
#include "tests/support/private_network.h"

namespace {

constexpr const char* kEtcd = DDPLAUNCH_SOURCE_DIR "/.env/etcd/bin/etcd";

class Failover : public PrivateNetwork {
 protected:
  // A launcher with one rank.
  struct Node {
    Node(int its_host, const Words& command, const ddplaunch::Variables& variables)
        : host(its_host), job(on_host(host, command), variables) {}

    // Waits until its rank has resumed in one more attempt.
    void await_attempt() {
      output = job.await(" is process ", ++attempts);
      const std::size_t line = output.rfind("rank ", output.rfind(" is process "));
      rank = static_cast<int>(number_after(output.substr(line), "rank "));
      worker = static_cast<pid_t>(number_after(output.substr(line), " is process "));
      daemon = parent_of(worker);
    }
    void signal_all(int signal) const {
      for (const pid_t pid : {daemon, worker}) ASSERT_TRUE(pid > 1 && kill(pid, signal) == 0);
    }

    int host;
    Job job;
    std::string output;
    int attempts = 0;
    int rank = -1;
    pid_t worker = 0;
    pid_t daemon = 0;
  };

  explicit Failover(Words programs = {}) : PrivateNetwork(std::move(programs)) {}
  void SetUp() override {
    PrivateNetwork::SetUp();
    if (is_ready()) add_hosts(5);
  }

  Node& start(int host, const Words& more_flags = {}) {
    Words flags = flags_;
    flags.insert(flags.end(), more_flags.begin(), more_flags.end());
    Node& node =
        nodes_.emplace_back(host,
                            ddplaunch_with(run_.arguments(
                                1, {"epochs=99999999", "every=99999999", "tell=3", mode_}, flags)),
                            state_of(host));
    members_.push_back(&node);
    return node;
  }

  void start_job(const std::string& nodes, int count) {
    flags_.insert(flags_.end(), {"--nnodes", nodes, "--rdzv-conf=last_call_timeout=600"});
    for (int host = 0; host < count; ++host) start(host);
    await_attempt();
  }

  // Returns the leader, when all members train and every node has a snapshot of this attempt.
  Node& await_attempt() {
    for (Node* node : members_) node->await_attempt();
    Node& leader = this->leader();
    std::int64_t step = 0;
    if (const std::size_t at = leader.output.rfind(", after step "); at != std::string::npos) {
      step = number_after(leader.output.substr(at), ", after step ");
    }
    segments_.emplace_back(static_cast<int>(members_.size()), step);
    leader.job.await(fmt::format("past step {} ", step + 3));
    return leader;
  }

  Node& leader() { return **std::ranges::min_element(members_, {}, &Node::rank); }
  Node& lose_leader() {
    Node& lost = leader();
    std::erase(members_, &lost);
    return lost;
  }

  // The same world sizes for the same steps, but on one node and through the disk.
  void stop_and_expect_the_bits_of_planned_changes() {
    members_.back()->job.signal(SIGTERM);
    for (Node* node : members_) expect_ending(node->job.finish(), 75, {"with its state saved"});
    const ResumableRun planned;
    for (std::size_t index = 0; index < segments_.size(); ++index) {
      const auto end =
          index + 1 < segments_.size() ? segments_[index + 1].second : run_.newest().step;
      planned.launch(segments_[index].first, {"epochs=99999999", mode_},
                     {"--backend=gloo", "--max-steps", std::to_string(end)});
    }
    run_.expect_same_bits_as(planned);
  }

  ddplaunch::Variables state_of(int host) const {
    return {{"DDPLAUNCH_STATE_DIR", scratch_.path() / std::to_string(host)},
            {"DDPLAUNCH_SECRET", "a secret"}};
  }

  ResumableRun run_;
  std::string mode_ = "sharded";
  Words flags_{"--rdzv-endpoint=host0,host1,host2", "--max-restarts=1", "--heartbeat-timeout=3s",
               "--snapshot-percent=100"};
  std::list<Node> nodes_;
  std::vector<Node*> members_;
  std::vector<std::pair<int, std::int64_t>>
      segments_;  // A world size, and the step it starts after.
};

TEST_F(Failover, OutlivesAKilledLeaderAndItsFrozenSuccessor) {
  flags_.insert(flags_.end(), {"--log-dir", scratch_.path() / "logs", "--log-every=1"});
  start_job("2:4", 4);
  lose_leader().signal_all(SIGKILL);
  EXPECT_THAT(
      await_attempt().output,
      testing::ContainsRegex("node 0 at host0 was lost.*now leads the job.*going on with 3 "
                             "nodes.*snapshot in memory, after step [0-9]+ at a world size of 4"));
  // Its rank still holds the lock of the checkpoints.
  Node& frozen = lose_leader();
  frozen.signal_all(SIGSTOP);
  await_attempt();
  const std::string status =
      Job({built("bin/ddplaunch"), "status", "--json"}, state_of(members_.back()->host))
          .finish()
          .output;
  EXPECT_EQ(count_of(status, R"("attempt":2)"), 1) << status;
  EXPECT_EQ(count_of(status, R"("pid":)"), 2) << status;

  frozen.signal_all(SIGCONT);
  members_.push_back(&frozen);
  await_attempt();
  stop_and_expect_the_bits_of_planned_changes();

  std::string lines;
  for (const auto& file : std::filesystem::recursive_directory_iterator(scratch_.path() / "logs")) {
    if (file.path().filename() == "metrics.jsonl") {
      lines += ddplaunch::read_start_of(file, 1U << 26U);
    }
  }
  for (const auto& [ranks, step] : segments_) {
    EXPECT_THAT(lines, testing::HasSubstr(fmt::format(R"("step":{},)", step + 1)));
  }
}

TEST_F(Failover, ALeaderThatIsCutOffTrainsNoFurther) {
  mode_ = "split";
  flags_.emplace_back("--join-timeout=8s");
  start_job("1:3", 3);
  Node& alone = lose_leader();
  cut_off(alone.host);
  await_attempt();
  const JobResult minority = alone.job.finish();
  expect_ending(minority, 125, {"majority of"});
  EXPECT_EQ(count_of(minority.output, " is process "), 1) << minority.output;
  stop_and_expect_the_bits_of_planned_changes();
}

TEST_F(Failover, AFollowerThatIsCutOffIsLeftBehindAndJoinsAgain) {
  mode_ = "static";
  start_job("2:3", 3);
  Node& follower = *members_.back();
  members_.pop_back();
  cut_off(follower.host);
  EXPECT_EQ(await_attempt().host, 0);
  follower.job.await("looking for the job's next leader");
  reconnect(follower.host);
  members_.push_back(&follower);
  EXPECT_EQ(await_attempt().host, 0);
  stop_and_expect_the_bits_of_planned_changes();
}

TEST_F(Failover, ReplacementsFindTheJobAndTheRestartsAreStillCounted) {
  mode_ = "local";
  start_job("2:3", 3);
  kill(members_.back()->worker, SIGKILL);
  await_attempt();
  Node& first = lose_leader();
  first.signal_all(SIGKILL);
  first.job.finish();
  await_attempt();
  expect_refusal(
      Job(on_host(4, ddplaunch_with(run_.arguments(1, {}, {"--nnodes=2:3", flags_[0], flags_[1]}))))
          .finish(),
      2, {"secret"});
  // This one knows only its own address, so the leader must invite it.
  const Node& replacement = start(0, {"--rdzv-endpoint=host0"});
  await_attempt();
  EXPECT_GT(replacement.rank, 0);
  replacement.signal_all(SIGKILL);
  members_.pop_back();
  await_attempt();
  start(4);
  kill(await_attempt().worker, SIGKILL);
  for (Node* node : members_) {
    expect_ending(node->job.finish(), 128 + SIGKILL, {"root cause: rank 0"});
  }
}

TEST_F(Failover, ShortMemoryOnOneNodeEndsTheSnapshotsOfAll) {
  flags_.insert(flags_.end(), {"--nnodes=2", "--rdzv-endpoint=host0"});
  start(0);
  const std::string meminfo =
      scratch_.write("meminfo", "MemTotal: 9000000 kB\nMemAvailable: 600000 kB\n");
  Words command{"sh", "-c", R"(mount --bind "$0" /proc/meminfo && exec "$@")", meminfo};
  std::ranges::copy(ddplaunch_with(run_.arguments(
                        1, {"epochs=99999999", "every=99999999", "tell=3", mode_}, flags_)),
                    std::back_inserter(command));
  members_.push_back(&nodes_.emplace_back(1, command, state_of(1)));
  EXPECT_THAT(await_attempt().job.await("given up"),
              testing::ContainsRegex("on host1, .* memory is short"));
  stop_and_expect_the_bits_of_planned_changes();
}

class FailoverWithEtcd : public Failover {
 protected:
  FailoverWithEtcd() : Failover({kEtcd}) {}
  void SetUp() override {
    Failover::SetUp();
    if (!is_ready()) return;
    const char* url = "http://10.9.0.14:2379";
    etcd_.emplace(on_host(4, {kEtcd, "--data-dir", scratch_.path() / "etcd", "--listen-client-urls",
                              url, "--advertise-client-urls", url, "--election-timeout=500"}));
    etcd_->await("serving insecure client requests");
    // Nothing listens at the first endpoint.
    flags_[0] = "--rdzv-endpoint=host3,http://host4:2379";
    flags_.insert(flags_.end(), {"--rdzv-backend=etcd", "--rdzv-id=a job"});
  }
  void TearDown() override {
    if (etcd_) etcd_->signal(SIGKILL);
  }

  std::optional<Job> etcd_;
};

TEST_F(FailoverWithEtcd, OneOfTwoNodesGoesOnAndTheJobCanRunAgainAtOnce) {
  start_job("1:2", 2);
  lose_leader().signal_all(SIGKILL);
  await_attempt();
  start(2);
  await_attempt();
  Node& alone = lose_leader();
  cut_off(alone.host);
  await_attempt();
  alone.job.await("could not renew its lease");
  reconnect(alone.host);
  members_.push_back(&alone);
  await_attempt();
  stop_and_expect_the_bits_of_planned_changes();

  const Words again = ddplaunch_with(shell_ranks(
      1, "echo again",
      {"--nnodes=2", flags_[0], "--rdzv-backend=etcd-v2", "--rdzv-id=a job", "--join-timeout=5s"}));
  Job one(on_host(0, again));
  Job other(on_host(1, again));
  expect_both(one, other, 0, {"again"});
}

}  // namespace
