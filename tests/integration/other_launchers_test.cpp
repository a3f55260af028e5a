// Workers under the real mpirun and torchrun, with no launcher of ours.

#include <fmt/format.h>

#include "common/cores.h"
#include "tests/integration/resumable_job.h"
#include "tests/support/private_network.h"

namespace {

class OpenMpi : public PrivateNetwork {
 protected:
  OpenMpi() : PrivateNetwork({"mpirun"}) {}

  JobResult mpirun(int ranks, const Words& command,
                   ddplaunch::Variables variables = {{"DDPLAUNCH_DEVICE", "cpu"}}) const {
    Words words{"mpirun", "--allow-run-as-root", "--oversubscribe", "-n", std::to_string(ranks)};
    words.insert(words.end(), command.begin(), command.end());
    variables["TMPDIR"] = scratch_.path();
    return Job(words, variables).finish();
  }

  const std::string worker_ = built("bin/ddplaunch-worker");
  const std::string trainer_ = built("tests/scenarios.so");
};

TEST_F(OpenMpi, StartsAJobThatTrainsAsOursDoes) {
  const ResumableRun ours;
  const ResumableRun theirs;
  ours.launch(4);
  expect_ending(mpirun(4, {worker_, trainer_, "resumable", "dir=" + theirs.directory().string()}),
                0, {"rank 3 is"});
  theirs.expect_same_bits_as(ours);
  expect_ending(mpirun(2, {worker_, trainer_, "last_rank_ends", "throw"}), 1,
                {"rank 1 failed: the disk is full"});
}

TEST_F(OpenMpi, EachRankRestoresAndTestsOnItsOwnDevice) {
  const ResumableRun run;
  run.launch(1);
  const auto result = mpirun(4,
                             {built("tests/rig/ddplaunch-worker"), trainer_, "resumable",
                              "read_only", "dir=" + run.directory().string()},
                             {{"RIG_DEVICES", "libsim_devices.so"},
                              {"LD_LIBRARY_PATH", built("tests/rig")},
                              {"DDPLAUNCH_STRICT_PLACEMENT", "1"}});
  expect_ending(result, 0, {"after step 21"});
  for (int rank = 0; rank < 4; ++rank) {
    expect_ending(result, 0, {fmt::format("rank {0} tested on sim:{0}", rank)});
  }
}

TEST_F(OpenMpi, BindsEachRankToOneCoreUnlessItIsToldNotTo) {
  const auto threads_with = [&](Words flags) {
    flags.insert(flags.end(), {worker_, trainer_, "print_place"});
    return number_after(mpirun(1, flags).output, " with ");
  };
  EXPECT_EQ(threads_with({}), 1);
  EXPECT_EQ(threads_with({"--bind-to", "none"}), ddplaunch::usable_cores());
}

TEST_F(OpenMpi, TheInnermostLauncherWins) {
  expect_ending(mpirun(3, {worker_, trainer_, "print_place"}, task_of_two(1, 29999)), 0,
                {"rank 2 of 3", "sum 3"});
  const auto nested = mpirun(2, {built("bin/ddplaunch"), "--nproc=3", trainer_, "print_place"});
  EXPECT_EQ(count_of(nested.output, "sum 3"), 6) << nested.output;
}

class Torchrun : public PrivateNetwork {};

// Its store keeps the keys of the attempt that failed.
TEST_F(Torchrun, RestartsWorkersOnTwoNodes) {
  add_hosts(2);
  const ResumableRun run;
  const ResumableRun unbroken;
  unbroken.launch(2);
  const auto agent = [&](int host) {
    return Job(
        on_host(host, {DDPLAUNCH_PEER_PYTHON, "-m", "torch.distributed.run", "--nnodes=2",
                       "--max-restarts=2", "--rdzv-backend=c10d", "--rdzv-endpoint=host0:29400",
                       "--no-python", built("bin/ddplaunch-worker"), built("tests/scenarios.so"),
                       "resumable", "every=5", "die=12", "dir=" + run.directory().string()}),
        {{"TMPDIR", scratch_.path()}, {"DDPLAUNCH_DEVICE", "cpu"}});
  };
  Job first = agent(0);
  Job second = agent(1);
  expect_ending(first.finish(), 0, {"after step 10."});
  EXPECT_EQ(second.finish().code, 0);
  run.expect_same_bits_as(unbroken);
}

}  // namespace
