// Jobs under a real Slurm, of two nodes that are both this host.

#include <fmt/format.h>

#include "tests/integration/resumable_job.h"
#include "tests/support/private_network.h"

namespace {

constexpr const char* kTemplate = DDPLAUNCH_SOURCE_DIR "/scripts/templates/train.sbatch";

class Slurm : public PrivateNetwork {
 protected:
  Slurm() : PrivateNetwork({"slurmctld", "slurmd", "srun", "script"}) {}

  void SetUp() override {
    PrivateNetwork::SetUp();
    if (!is_ready()) return;
    name_hosts("127.0.0.1 node09 node10 " + ddplaunch::host_name() + '\n');
    const std::string script = DDPLAUNCH_SOURCE_DIR "/tests/support/slurm.sh";
    // In a namespace of processes too, so that the kernel ends all that Slurm has started.
    daemons_.emplace(Words{"unshare", "--pid", "--fork", "--kill-child", "--mount-proc", script,
                           scratch_.path()});
    daemons_->await("ready");
  }

  Job start(const Words& command, ddplaunch::Variables variables = {}) const {
    const std::string path = built("bin") + ':' + ddplaunch::process_environment().at("PATH");
    variables.insert({{"SLURM_CONF", scratch_.path() / "slurm.conf"},
                      {"DDPLAUNCH_DEVICE", "cpu"},
                      {"PATH", path}});
    return Job(command, variables);
  }

  Job start_srun(Words flags, const Words& command) const {
    flags.insert(flags.begin(), "srun");
    flags.insert(flags.end(), command.begin(), command.end());
    return start(flags);
  }

  std::optional<Job> daemons_;
  const std::string trainer_ = built("tests/scenarios.so");
};

TEST_F(Slurm, ALauncherNeedsNoFlags) {
  expect_ending(start_srun({"-N2"}, {"ddplaunch", "--nproc=2", trainer_, "print_place"}).finish(),
                0, {"rank 3 of 4", "sum 4"});
  expect_ending(start_srun({"-N2", "-n3"}, {"ddplaunch", trainer_, "print_place"}).finish(), 0,
                {"rank 2 of 3", "sum 3"});
  expect_ending(start_srun({"-N2"}, {"ddplaunch", "/bin/sh", "-c",
                                     "echo $RANK at $MASTER_ADDR of $SLURM_STEP_NODELIST"})
                    .finish(),
                0, {"1 at node09 of node[09-10]"});
  const auto failed = start_srun({"-N2"}, {"ddplaunch", trainer_, "last_rank_ends", "7"}).finish();
  EXPECT_EQ(failed.code, 7);
  EXPECT_EQ(count_of(failed.output, "root cause: rank 1"), 2) << failed.output;
}

TEST_F(Slurm, NorDoesAWorker) {
  for (const char* order : {"block", "cyclic"}) {
    expect_ending(
        start_srun({"-N2", "-n3", "-m", order}, {"ddplaunch-worker", trainer_, "print_place"})
            .finish(),
        0, {"rank 2 of 3", "sum 3"});
  }
  // The launcher is inside srun, and so its ranks are its own.
  const auto apart =
      start_srun({"-N2"}, {"ddplaunch", "--standalone", "--nproc=3", trainer_, "print_place"})
          .finish();
  EXPECT_EQ(count_of(apart.output, "sum 3"), 6) << apart.output;
}

TEST_F(Slurm, AnSrunInTheShellOfAnotherFormsOneJob) {
  const auto typed_in_a_shell = [&](const std::string& line) {
    return start({"script", "--quiet", "--return", "--command",
                  R"(srun --pty -N2 sh -c '[ $SLURM_PROCID = 1 ] || sh -c "$LINE; true"')",
                  "/dev/null"},
                 {{"LINE", line}, {"TRAINER", trainer_}})
        .finish();
  };
  expect_ending(typed_in_a_shell("srun --overlap -N2 ddplaunch $TRAINER print_place"), 0,
                {"rank 0 of 2", "rank 1 of 2"});
  expect_ending(typed_in_a_shell("ddplaunch $TRAINER print_place"), 0,
                {"rank 0 of 1", "--pty has started 2 tasks"});
}

TEST_F(Slurm, TwoJobsOnOneHostDoNotCollide) {
  for (const char* program : {"ddplaunch", "ddplaunch-worker"}) {
    Job other = start_srun({"-N2"}, {program, trainer_, "exchange_for_ever"});
    other.await("running", 2);
    expect_ending(start_srun({"-N2"}, {program, trainer_, "print_place"}).finish(), 0,
                  {"rank 1 of 2"});
    start({"scancel", "--user=root"}).finish();
    other.finish();
  }
}

TEST_F(Slurm, ContradictoryCountsAreBothNamed) {
  expect_ending(start_srun({"-N2"}, {"ddplaunch", "--nnodes=3", "true"}).finish(), 2,
                {"--nnodes is 3, but srun has started 2 launchers on 2 nodes"});
  expect_ending(start_srun({"-N2", "-n4"}, {"ddplaunch", "--nproc=2", "true"}).finish(), 2,
                {"--nproc asks", "srun has started 4 launchers on 2 nodes"});
}

TEST_F(Slurm, TheTemplateSurvivesTheTimeLimitAndPreemptionWithTheSameBits) {
  const ResumableRun requeued;
  const std::string log = scratch_.write("job.log", "");
  Job reader({"tail", "--follow", "--lines=+1", log});
  Words submit{"sbatch", "--nodes=2", "--chdir", scratch_.path(), "--output", log, kTemplate};
  const Words job = requeued.arguments(1, {"epochs=99999999"});
  submit.insert(submit.end(), job.begin(), job.end());
  const std::string id =
      std::to_string(number_after(start(submit).finish().output, "Submitted batch job "));
  // Slurm would hold a requeued job back for two minutes. Nothing tells us when it is back in the
  // queue.
  const auto hurry = [&] {
    start(
        {"timeout", "100", "sh", "-c",
         R"sh(until [ "$(squeue -h -j "$0" -o %T)" = PENDING ]; do sleep 0.2; done; sleep 2; scontrol update job "$0" StartTime=now)sh",
         id})
        .finish();
  };

  reader.await("is process", 2);
  EXPECT_THAT(start({"scontrol", "--details", "show", "job", id}).finish().output,
              testing::HasSubstr("Mem=2000"));       // All that a node has.
  start({"scancel", "--signal=TERM", id}).finish();  // As --signal does before the time limit.
  reader.await("with its state saved", 2);
  hurry();
  reader.await("is process", 4);
  EXPECT_EQ(start_srun({"--partition=urgent", "-N2", "--exclusive"}, {"true"}).finish().code, 0);
  EXPECT_THAT(reader.await("with its state saved", 4), testing::HasSubstr("PREEMPTION"));
  hurry();
  reader.await("is process", 6);
  start({"scancel", id}).finish();
  EXPECT_EQ(count_of(reader.await("with its state saved", 6), "resumed from"), 2);
  EXPECT_EQ(start({"timeout", "100", "sh", "-c",
                   R"sh(while [ -n "$(squeue -h)" ]; do sleep 0.2; done)sh"})
                .finish()
                .code,
            0);

  const ResumableRun unbroken;
  unbroken.launch(2, {"epochs=99999999"}, {"--max-steps", std::to_string(requeued.newest().step)});
  requeued.expect_same_bits_as(unbroken);
}

TEST_F(Slurm, TheTemplateOutlivesItsFirstLauncherAndAnotherStepJoins) {
  const ResumableRun run;
  const std::string log = scratch_.write("job.log", "");
  Job reader({"tail", "--follow", "--lines=+1", log});
  const Words job = run.arguments(1, {"epochs=99999999", "every=50"});
  Words submit{"sbatch",  "--nodes=2",     "--ntasks=3", "--ntasks-per-node=2",
               "--chdir", scratch_.path(), "--output",   log,
               kTemplate};
  submit.insert(submit.end(), job.begin(), job.end());
  const std::string id =
      std::to_string(number_after(start(submit).finish().output, "Submitted batch job "));
  const Words step{"--jobid", id, "--overlap", "-N1", "-n1"};

  // Slurm's processes have ids of their own, so the signal must come from among them.
  const long rank = number_after(reader.await("is process", 3), "rank 0 is process ");
  start_srun(step, {"sh", "-c", R"(kill -KILL $(ps -o ppid= -p "$0"))", std::to_string(rank)})
      .finish();
  reader.await("going on with 2 nodes");
  Words replace{"ddplaunch", "--nnodes=2:3", "--max-restarts=10", "--rdzv-id=slurm-" + id};
  replace.insert(replace.end(), job.begin(), job.end());
  Job replacement = start_srun(step, replace);
  replacement.await("is process");
  reader.await("at a world size of 2");
  start({"scancel", "--signal=TERM", id}).finish();
  EXPECT_EQ(run.inspect().code, 0);
  // The script has found the exit code 75, although srun has lost a task.
  EXPECT_EQ(
      start({"timeout", "100", "sh", "-c",
             R"sh(until [ "$(squeue -h -j "$0" -o %T)" = PENDING ]; do sleep 0.2; done)sh", id})
          .finish()
          .code,
      0);
  replacement.finish();
}

}  // namespace
