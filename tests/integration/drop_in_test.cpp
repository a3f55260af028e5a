// Job scripts written for torchrun, compared with the real one where that can be done.

#include <gmock/gmock.h>

#include <set>
#include <sstream>

#include "common/environment.h"
#include "common/network.h"
#include "tests/integration/scenario_job.h"
#include "tests/support/scratch_dir.h"

namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

const ddplaunch::Variables kPython{{"PYTHON_EXEC", DDPLAUNCH_PEER_PYTHON},
                                   {"PYTHONDONTWRITEBYTECODE", "1"},
                                   {"GLOO_SOCKET_IFNAME", "lo"},
                                   {"OMP_NUM_THREADS", "1"}};

constexpr const char* kPrefix = "<${role_name} ${rank}>";

JobResult torchrun(std::vector<std::string> arguments) {
  const ScratchDir its_litter;
  auto variables = kPython;
  variables["TMPDIR"] = its_litter.path();
  variables["TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"] = kPrefix;  // In 2.11 it has no flag.
  arguments.insert(arguments.begin(), {DDPLAUNCH_PEER_PYTHON, "-m", "torch.distributed.run"});
  return Job(arguments, variables).finish();
}

std::multiset<std::string> lines_with(const std::string& part, const std::string& text) {
  std::multiset<std::string> found;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (line.find(part) != std::string::npos) found.insert(line);
  }
  return found;
}

// Each log's path below the run's folder, with its lines.
std::map<std::string, std::multiset<std::string>> logs_in(const fs::path& log_dir) {
  const fs::path run = fs::directory_iterator(log_dir)->path();
  EXPECT_TRUE(run.filename().string().starts_with("my_run_"));
  std::map<std::string, std::multiset<std::string>> logs;
  for (const auto& entry : fs::recursive_directory_iterator(run)) {
    if (entry.path().extension() == ".log") {
      logs[entry.path().lexically_relative(run)] = lines_with("", read_file(entry));
    }
  }
  return logs;
}

TEST(DropIn, VariablesConsoleAndLogsAreTorchruns) {
  const auto flags = [](const ScratchDir& logs) -> std::vector<std::string> {
    return {"--nnodes=1",
            "--nproc_per_node=3",
            "--master_addr=127.0.0.1",
            "--master_port=" + std::to_string(ddplaunch::listen_on_loopback(0).port),
            "--rdzv_id=my_run",
            "--role=actor",
            "--max_restarts=2",
            "--log_dir",
            logs.path(),
            "--tee",
            "0:3,1:1,2:1",
            "-r",
            "1:2",
            "--local_ranks_filter=0,1",
            "--duplicate_stdout_filters=apple",
            "--no-python",
            "sh",
            "-c",
            "echo = $0 $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK "
            "$GROUP_WORLD_SIZE $ROLE_NAME $ROLE_RANK "
            "$ROLE_WORLD_SIZE $MASTER_ADDR $TORCHELASTIC_RESTART_COUNT $TORCHELASTIC_MAX_RESTARTS "
            "$TORCHELASTIC_RUN_ID "
            "$TORCH_NCCL_ASYNC_ERROR_HANDLING $(basename $TORCHELASTIC_ERROR_FILE); echo = apple; "
            "echo = pear >&2",
            "r${local_rank}"};
  };
  const ScratchDir our_logs;
  const ScratchDir their_logs;
  auto our_flags = flags(our_logs);
  our_flags.insert(our_flags.begin(), {"--log-line-prefix-template", kPrefix});
  const auto ours = launch(our_flags);
  const auto theirs = torchrun(flags(their_logs));
  EXPECT_EQ(ours.code, 0);
  EXPECT_EQ(lines_with(">= ", ours.output).size(), 5U) << ours.output;
  EXPECT_EQ(lines_with("", ours.output), lines_with(">= ", theirs.output));
  EXPECT_EQ(logs_in(our_logs.path()), logs_in(their_logs.path()));
}

TEST(DropIn, APythonScriptTrainsFailsAndStartsAgain) {
  const std::string script = DDPLAUNCH_SOURCE_DIR "/tests/integration/ddp_script.py";
  const ScratchDir logs;
  const auto result = launch({"--standalone", "--nproc-per-node", "2", "--max-restarts", "1",
                              "--log-dir", logs.path(), script, "1"},
                             kPython);
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_THAT(result.output, HasSubstr("\nroot cause: rank 1 on " + ddplaunch::host_name() +
                                       " exited with code 1: ValueError: the batch is bad\n"));
  EXPECT_EQ(count_of(result.output, "attempt 1 gradient 0.5\n"), 2);
  EXPECT_TRUE(fs::exists(fs::directory_iterator(logs.path())->path() / "attempt_0/1/error.json"));
}

JobResult use_the_store(const std::string& how, const ddplaunch::Variables& variables = kPython) {
  const std::string script = DDPLAUNCH_SOURCE_DIR "/tests/integration/store_script.py";
  const std::string free_port = std::to_string(ddplaunch::listen_on_loopback(0).port);
  return launch({"--nproc=2", script, how, free_port}, variables);
}

TEST(DropIn, TheStoreOfAPythonScriptOutlivesItsRanks) {
  for (const char* how : {"only_connects", "rank_0_ends_first", "takes_another_port"}) {
    const JobResult result = use_the_store(how);
    expect_ending(result, 0, {"rank 0 is done", "rank 1 is done"});
    EXPECT_EQ(count_of(result.output, "failed to bind"), 0) << result.output;
  }
}

TEST(DropIn, AScriptThatNeedsTheStoresPortGetsIt) {
  expect_ending(use_the_store("listens_itself"), 0, {"without a store", "rank 0 is done"});
  auto variables = kPython;
  variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1";
  const JobResult at_once = use_the_store("listens_itself", variables);
  expect_ending(at_once, 0, {"rank 0 is done"});
  EXPECT_EQ(count_of(at_once.output, "in use"), 0);
}

TEST(DropIn, APythonModuleRunsAndShowsItsStackWhenItCrashes) {
  const ScratchDir dir;
  dir.write("crasher.py", "import ctypes\ndef deep():\n    ctypes.string_at(0)\ndeep()\n");
  auto variables = kPython;
  variables["PYTHONPATH"] = dir.path();
  const auto output = launch({"-m", "crasher"}, variables).output;
  EXPECT_THAT(output.substr(output.find("root cause: rank 0")),
              testing::ContainsRegex("died of SIGSEGV.*line 3 in deep"));
}

TEST(DropIn, TorchrunReadsATrainersErrorFile) {
  const auto result = torchrun({"--standalone", "--local-addr=127.0.0.1", "--no-python",
                                built("bin/ddplaunch-worker"), built("tests/scenarios.so"),
                                "last_rank_ends", "throw"});
  EXPECT_THAT(result.output,
              testing::ContainsRegex("traceback : last_rank_ends.*the disk is full"));
}

TEST(DropIn, ABusyPortIsNamed) {
  const auto taken = ddplaunch::listen_on_loopback(0);
  expect_refusal(launch({"--master-port", std::to_string(taken.port), "true"}), 125,
                 {"127.0.0.1:" + std::to_string(taken.port), "in use"});
}

}  // namespace
