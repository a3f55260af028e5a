// Jobs that are asked to save, or to save and stop.

#include <fmt/format.h>

#include <csignal>

#include "common/network.h"
#include "tests/integration/resumable_job.h"

namespace {

using testing::ElementsAre;
using Words = std::vector<std::string>;

constexpr const char* kEndless = "epochs=99999999";
constexpr const char* kSaved = "with its state saved. Run it again to go on.";

class Preemption : public testing::Test {
 protected:
  // Returns when every rank has its checkpoints open.
  Job& start(int ranks, const Words& wishes = {kEndless}, const Words& flags = {}) {
    job_ = std::make_unique<Job>(ddplaunch_with(run_.arguments(ranks, wishes, flags)), variables_);
    job_->await("is process", ranks);
    return *job_;
  }

  JobResult ask(const char* verb) const {
    return Job({built("bin/ddplaunch"), verb}, variables_).finish();
  }

  void expect_to_go_on_exactly(int ranks) const {
    const Words flags{"--max-steps", std::to_string(run_.newest().step + 9)};
    const ResumableRun unbroken;
    EXPECT_EQ(unbroken.launch(ranks, {kEndless}, flags).code, 0);
    EXPECT_EQ(run_.launch(ranks, {kEndless}, flags).code, 0);
    run_.expect_same_bits_as(unbroken);
  }

  ResumableRun run_;
  ScratchDir state_;
  ddplaunch::Variables variables_{{"DDPLAUNCH_STATE_DIR", state_.path()}};
  std::unique_ptr<Job> job_;
};

TEST_F(Preemption, EachSignalThatStopsAJobSavesIt) {
  for (const auto& [signal, name] : std::map<int, std::string>{
           {SIGTERM, "SIGTERM"}, {SIGINT, "SIGINT"}, {SIGHUP, "SIGHUP"}, {SIGUSR1, "SIGUSR1"}}) {
    Job& job = start(3, {kEndless}, {"--signals-to-handle", "USR1", "--max-restarts", "1"});
    job.signal(signal);
    const auto result = job.finish();
    expect_ending(result, 75, {"stopped by " + name, kSaved});
    EXPECT_EQ(number_after(result.output, "stopped after "), run_.newest().step);
  }
  expect_to_go_on_exactly(3);
}

TEST_F(Preemption, OneRanksSignalAmidBackwardIsEnough) {
  for (const char* backend : {"shm", "gloo"}) {
    const std::int64_t step = backend == std::string("shm") ? 4 : 13;
    const auto result =
        run_.launch(3, {fmt::format("signal_in={}", step), fmt::format("signal={}", SIGTERM)},
                    {"--backend", backend, "--max-restarts", "1"});
    expect_ending(result, 75, {"stopped by a rank", kSaved});
    EXPECT_THAT(run_.newest().step, testing::AnyOf(step, step + 1));
    if (step == 4) expect_to_go_on_exactly(3);
    std::filesystem::remove_all(run_.directory());
  }
}

TEST_F(Preemption, SoIsTheStopCommandAndTheTimeLimit) {
  Job& job = start(2);
  EXPECT_EQ(ask("stop").code, 0);
  expect_ending(job.finish(), 75, {kSaved});
  // Whether the limit finds the trainer ready depends on the machine's load.
  JobResult limited;
  for (int seconds = 1; seconds < 60 && limited.code != 75; seconds *= 2) {
    limited = run_.launch(2, {kEndless}, {"--time-limit", std::to_string(seconds)});
  }
  expect_ending(limited, 75, {"the --time-limit of", kSaved});
  expect_refusal(launch(shell_ranks(1, "exec sleep 600", {"--time-limit", "50ms"})), 128 + SIGTERM,
                 {"--time-limit of 50ms"});
}

TEST_F(Preemption, Usr1AndTheCheckpointCommandSaveAndTheJobGoesOn) {
  Job& job = start(2);
  job.signal(SIGUSR1);
  job.await("saved ");
  const std::int64_t first = run_.newest().step;
  const auto asked = ask("checkpoint");
  EXPECT_EQ(asked.code, 0) << asked.output;
  EXPECT_EQ(number_after(asked.output, "has saved step "), run_.newest().step);
  EXPECT_GT(run_.newest().step, first);
  job.signal(SIGTERM);
  EXPECT_EQ(job.finish().code, 75);
  expect_to_go_on_exactly(2);
}

TEST_F(Preemption, TheCheckpointCommandSaysWhyThereIsNone) {
  Job shell(ddplaunch_with(shell_ranks(1, "echo ready; exec sleep 600")), variables_);
  shell.await("ready");
  expect_refusal(ask("checkpoint"), 1, {"has not saved", "no trainer"});
  shell.signal(SIGTERM);
  shell.finish();

  variables_.merge(run_.with_fault("1 1 full"));
  start(2);
  expect_refusal(ask("checkpoint"), 1, {"its ranks ended first"});
}

TEST_F(Preemption, AnIntervalSavesByTheClock) {
  start(2, {kEndless, "interval=20", "keep=2"}).await("saved ", 4);
  job_->signal(SIGTERM);
  EXPECT_EQ(job_->finish().code, 75);
  EXPECT_EQ(run_.names().size(), 2);
}

TEST_F(Preemption, MaxStepsEndsWellWithOrWithoutCheckpoints) {
  expect_ending(run_.launch(2, {}, {"--max-steps", "4"}), 0, {"step 4 is the last by --max-steps"});
  expect_ending(run_.launch(2, {}, {}, {{"DDPLAUNCH_MAX_STEPS", "4"}}), 0, {"no step left"});
  EXPECT_THAT(run_.names(), ElementsAre("step-00000004"));
  const auto plain = launch({"--nproc", "2", "--max-steps", "3", built("examples/minimal.so")});
  EXPECT_EQ(plain.code, 0);
  EXPECT_THAT(plain.summary, testing::HasSubstr("finished after 3 steps"));
  expect_refusal(launch(shell_ranks(1, "true", {"--max-steps", "3"})), 2, {"no trainer"});
}

TEST_F(Preemption, AStopThatCouldNotSaveSaysSoAndIsNot75) {
  start(2, {"stick=2"}, {"--shutdown-timeout", "50ms"}).await("stuck");
  job_->signal(SIGTERM);
  expect_ending(job_->finish(), 128 + SIGTERM,
                {"killed before it had saved", "--shutdown-timeout"});

  variables_.merge(run_.with_fault("1 1 full"));
  start(2).signal(SIGTERM);
  expect_ending(job_->finish(), 128 + SIGTERM, {"It could not save", "No space left"});
}

TEST_F(Preemption, AfterAFailureTheOtherRanksDoNotWaitToSave) {
  const std::string output = start(2, {"stick=2"}, {"--shutdown-timeout", "1h"}).await("stuck");
  kill(static_cast<pid_t>(number_after(output, "rank 0 is process ")), SIGKILL);
  expect_ending(job_->finish(), 128 + SIGKILL, {"ddplaunch stopped rank 1"});
}

TEST_F(Preemption, TheTrainersOwnHandlersStillRun) {
  start(2, {kEndless, "own_handler"}).signal(SIGTERM);
  expect_ending(job_->finish(), 75, {"handled\n"});
  const auto caught = launch(scenario(2, {"catches_stopped", state_.path() / "other"}));
  expect_ending(caught, 75, {"tidying up", "near/step-00000001", "far/step-00000001", kSaved});
  EXPECT_EQ(count_of(caught.output, "swallowed"), 0);
}

TEST_F(Preemption, AStopMayComeTooLateForASave) {
  for (const auto& [then, code] :
       std::map<std::string, int>{{"ends", 0}, {"steps_on", 128 + SIGTERM}}) {
    Job job(ddplaunch_with(scenario(2, {"stop_comes_late", run_.directory(), then})), variables_);
    job.await("running", 2);
    if (code != 0) expect_refusal(ask("checkpoint"), 1, {"has closed its checkpoints"});
    job.signal(SIGTERM);
    EXPECT_EQ(job.finish().code, code);
  }
}

TEST_F(Preemption, WorkersWithNoLauncherAgreeAmongThemselves) {
  const int port = ddplaunch::listen_on_loopback(0).port;
  const Words command{built("bin/ddplaunch-worker"), built("tests/scenarios.so"), "resumable",
                      kEndless, "dir=" + run_.directory().string()};
  Job first(command, task_of_two(0, port));
  Job second(command, task_of_two(1, port));
  second.await("is process");
  second.signal(SIGTERM);
  EXPECT_EQ(first.finish().code, 75);
  EXPECT_EQ(second.finish().code, 75);
  expect_to_go_on_exactly(2);
}

TEST_F(Preemption, AnotherProgramsOwn75IsPassedOn) {
  Job job(ddplaunch_with(shell_ranks(2, "trap 'exit 75' TERM; echo ready; sleep 600 & wait")));
  job.await("ready", 2);
  job.signal(SIGTERM);
  EXPECT_EQ(job.finish().code, 75);
}

}  // namespace
