// --detach, --debug-rank, and the subcommands that talk to a job.

#include <gmock/gmock.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <boost/json/parse.hpp>
#include <csignal>
#include <sstream>

#include "launcher/daemon/job_directory.h"
#include "tests/integration/scenario_job.h"
#include "tests/support/fifo.h"

namespace {

using testing::HasSubstr;

class Daemon : public testing::Test {
 protected:
  static std::vector<std::string> command(std::vector<std::string> words) {
    words.insert(words.begin(), built("bin/ddplaunch"));
    return words;
  }
  JobResult ask(const std::vector<std::string>& words) const {
    return Job(command(words), variables).finish();
  }

  std::string detach(const std::string& script) {
    const std::string id = launch(shell_ranks(2, script, {"--detach"}), variables).output;
    EXPECT_THAT(id, testing::MatchesRegex("[0-9a-f]{8}\n"));
    return detached_.emplace_back(id.substr(0, 8));
  }

  void TearDown() override {
    for (const std::string& id : detached_) ask({"stop", id});
  }

  const ScratchDir state;
  const Fifo gate;
  // A socket's own path could not be this long.
  const ddplaunch::Variables variables{
      {"DDPLAUNCH_STATE_DIR", state.path() / std::string(120, 'd')}, {"GATE", gate.path()}};

 private:
  std::vector<std::string> detached_;
};

TEST_F(Daemon, AJobIsNotDetachedIfItsStateCannotBeWritten) {
  const auto with_no_room = Job({"sh", "-c", R"(trap "" XFSZ; ulimit -f 0; exec "$@")", "sh",
                                 built("bin/ddplaunch"), "--device=cpu", "--detach", "true"},
                                variables)
                                .finish();
  expect_refusal(with_no_room, 125, {"cannot write the job's state", "Nothing was started"});
}

TEST_F(Daemon, StateAndEventsAreValidJsonWhateverBytesTheyQuote) {
  const ScratchDir logs;
  const std::string id = launch(shell_ranks(1, "echo caf\xE9 >&2; exit 3 # \xC3",
                                            {"--detach", "--log-dir", logs.path()}),
                                variables)
                             .output.substr(0, 8);
  EXPECT_EQ(ask({"wait", id}).code, 3);
  std::string lines = ask({"status", "--json", id}).output;
  for (const auto& folder : {logs.path(), state.path()}) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
      if (entry.path().extension().string().starts_with(".json")) lines += read_file(entry);
    }
  }
  EXPECT_EQ(count_of(lines, "caf\uFFFD >&2"), 3) << lines;
  std::istringstream each(lines);
  for (std::string line; std::getline(each, line);) EXPECT_NO_THROW(boost::json::parse(line));
}

TEST_F(Daemon, ADetachedJobCanBeFollowedAndIsRememberedAfterItsEnd) {
  const std::string id = detach(
      "echo hello $RANK; read line < $GATE; [ $RANK = 1 ] && echo bye && exit 7; exec sleep 600");
  Job follower(command({"logs", "-f", id}), variables);
  Job waiter(command({"wait"}), variables);
  follower.await("hello", 2);
  EXPECT_THAT(ask({"status"}).output, HasSubstr(id + "  running"));
  EXPECT_THAT(ask({"stacks", id.substr(0, 4)}).output, HasSubstr("py-spy dump"));
  gate.open_gate(2);
  EXPECT_THAT(follower.finish().output, HasSubstr("bye\nroot cause: rank 1"));
  expect_refusal(waiter.finish(), 7, {"root cause: rank 1"});

  expect_refusal(ask({"wait", id}), 7, {"root cause: rank 1"});
  EXPECT_THAT(ask({"logs", id}).output, HasSubstr("hello 0\n"));
  EXPECT_THAT(ask({"status", id}).output, HasSubstr("exit 7"));
  const auto status = ddplaunch::proto::decode_status(ask({"status", "--json", id}).output);
  EXPECT_EQ(status.value_or(ddplaunch::proto::JobStatus()).exit_code, 7);
  expect_refusal(ask({"stacks", id}), 125, {"it has ended"});
}

TEST_F(Daemon, AJobInTheForegroundAnswersToo) {
  Job job(ddplaunch_with(scenario(2, {"rank_1_sticks_at_step_5"})), variables);
  job.await("sticking");
  EXPECT_THAT(ask({"logs"}).output, HasSubstr("sticking\n"));
  const auto stacks = ask({"stacks"}).output;
  EXPECT_THAT(stacks,
              testing::ContainsRegex("rank 1, pid [0-9]+, running, at step 5:.*wait_for_nothing"));
  EXPECT_EQ(count_of(stacks, "ddplaunch_main"), 2) << stacks;
  EXPECT_THAT(ask({"status", "--json"}).output,
              HasSubstr(R"("state":"running","step":5,"collective":)"));

  Job follower(command({"logs", "--follow"}), variables);
  follower.await("sticking");
  EXPECT_EQ(ask({"stop"}).code, 0);
  EXPECT_THAT(follower.finish().output, HasSubstr("stopped by SIGTERM"));
  EXPECT_EQ(job.finish().code, 128 + SIGTERM);
  expect_refusal(ask({"wait"}), 2, {"you have no job"});
}

TEST_F(Daemon, WhichJobIsMeantMustBeClear) {
  const std::string first = detach("exec sleep 600");
  const std::string second = detach("exec sleep 600");
  expect_refusal(ask({"stop"}), 2, {"any of 2 jobs"});
  expect_refusal(ask({"stop", "../x"}), 2, {"no job '../x'"});
  EXPECT_EQ(ask({"stop", first}).code, 0);
  EXPECT_THAT(ask({"status"}).output,
              testing::AllOf(HasSubstr(first + "  exit 143"), HasSubstr(second + "  running")));
}

TEST_F(Daemon, ADetachedJobWhoseDaemonIsKilledIsRecordedAsFailed) {
  const std::string id = detach("echo under $PPID; exec sleep 600");
  Job follower(command({"logs", "-f"}), variables);
  kill(static_cast<pid_t>(number_after(follower.await("under", 2), "under")), SIGKILL);
  expect_refusal(ask({"wait", id}), 125, {"the launcher failed"});
}

TEST_F(Daemon, NonsenseOnItsSocketDoesTheJobNoHarm) {
  const std::string id = detach("read line < $GATE");
  const auto jobs = ddplaunch::JobDirectory::list(variables);
  const auto silent = jobs.at(0).connect();
  for (const std::string& nonsense :
       {std::string("stop\n"), std::string("\0\xff\n", 3), std::string(100'000, '{')}) {
    const auto socket = jobs.at(0).connect();
    send(socket.get(), nonsense.data(), nonsense.size(), MSG_NOSIGNAL);
    std::string answer(200, ' ');
    EXPECT_GT(read(socket.get(), answer.data(), answer.size()), 0);
    EXPECT_THAT(answer, HasSubstr("refusal"));
  }
  EXPECT_THAT(ask({"status"}).output, HasSubstr("running"));
  gate.open_gate(2);
  EXPECT_EQ(ask({"wait", id}).code, 0);
}

TEST_F(Daemon, ItsSocketIsOnlyEverInAFolderThatOthersCannotOpen) {
  namespace fs = std::filesystem;
  const fs::path folder = ddplaunch::JobDirectory::create(variables).path().parent_path();
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
  fs::permissions(folder, fs::perms::all);
  expect_refusal(launch({"--detach", "true"}, variables), 125,
                 {"not a folder that only you can open"});
  expect_refusal(launch({"echo", "it ran"}, variables), 0, {"warning", "it ran"});
}

TEST_F(Daemon, ARankIsHeldUntilADebuggerAttachesAndNothingTimesOut) {
  const std::vector<std::string> flags{"--debug-rank",         "1",  "--hang-timeout", "1ms",
                                       "--collective-timeout", "1ms"};
  for (const auto& arguments :
       {scenario(2, {"print_place"}, flags), shell_ranks(2, "echo rank $RANK of 2", flags)}) {
    Job job(ddplaunch_with(arguments), variables);
    const std::string before = job.await("gdb -p");
    EXPECT_THAT(before, testing::Not(HasSubstr("rank 1 of 2")));
    const auto rank = static_cast<pid_t>(number_after(before, "gdb -p"));
    ASSERT_EQ(ptrace(PTRACE_SEIZE, rank, nullptr, nullptr), 0);
    for (int status = 0; waitpid(rank, &status, __WALL) == rank && WIFSTOPPED(status);) {
      ptrace(PTRACE_CONT, rank, nullptr, nullptr);
    }
    expect_refusal(job.finish(), 0, {"rank 1 of 2"});
  }
}

}  // namespace
