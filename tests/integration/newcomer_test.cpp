// The help, the version, completion and ddplaunch new.

#include <gmock/gmock.h>

#include "tests/support/job.h"
#include "tests/support/scratch_dir.h"

namespace {

using testing::HasSubstr;

JobResult run_as_typed(std::vector<std::string> words) {
  words.insert(words.begin(), built("bin/ddplaunch"));
  return Job(words).finish();
}

// What bash offers for the last of the words.
std::string completions(const std::vector<std::string>& words) {
  std::vector<std::string> command{
      "bash", "-c",
      R"(cd "$EMPTY"; source <("$0" completion bash); COMP_WORDS=("$0" "$@"); COMP_CWORD=$#
         _ddplaunch "$0" "${!#}"; echo -n "${COMPREPLY[*]}")",
      built("bin/ddplaunch")};
  command.insert(command.end(), words.begin(), words.end());
  const ScratchDir empty;
  return Job(command, {{"EMPTY", empty.path()}}).finish().output;
}

TEST(Newcomer, TheVersionAndTheHelpSayWhatThereIs) {
  EXPECT_THAT(run_as_typed({"--version"}).output,
              testing::MatchesRegex("ddplaunch [0-9.]+ \\(LibTorch 2\\.[0-9.]+, "
                                    "(no CUDA, no NCCL|CUDA [0-9.]+, NCCL 2\\.[0-9.]+)\\)\n"));
  const std::string help = run_as_typed({"--help"}).output;
  for (const char* part :
       {"\nPlacement:", "\nOutput:", "\n  inspect  ", "\nExamples:\n  ddplaunch "}) {
    EXPECT_THAT(help, HasSubstr(part));
  }
}

TEST(Newcomer, BashCompletesSubcommandsFlagsAndTheirValues) {
  EXPECT_EQ(completions({"che"}), "check checkpoint");
  EXPECT_EQ(completions({"--nproc", "2", "--max-"}), "--max-restarts --max-steps");
  EXPECT_EQ(completions({"--device", "c"}), "cpu cuda");
  EXPECT_EQ(completions({"--detach", "--backend", "=", "g"}), "gloo");
  EXPECT_EQ(completions({"--nproc", ""}), "auto");
  EXPECT_EQ(completions({"check", "--j"}), "--json --junit --join-timeout");
  EXPECT_EQ(completions({"--nproc", "2", "train.so", "--max"}), "");
  expect_refusal(run_as_typed({"completion", "tcsh"}), 2, {"bash, zsh, fish"});
}

TEST(Newcomer, BashCompletesAJobsId) {
  const std::string id = launch({"--detach", "true"}).output;
  EXPECT_EQ(run_as_typed({"wait", id}).code, 0);
  EXPECT_EQ(completions({"logs", id.substr(0, id.size() - 2)}) + "\n", id);
}

TEST(Newcomer, NewWritesAProjectAndNeverOverwritesAFile) {
  const ScratchDir dir;
  const auto project = dir.path() / "a $(name) with;signs/inside/";
  EXPECT_EQ(run_as_typed({"new", project}).code, 0);
  EXPECT_EQ(read_file(project / "train.cpp"),
            read_file(DDPLAUNCH_SOURCE_DIR "/examples/starter/train.cpp"));

  const std::string mine = dir.write("train.cpp", "mine");
  expect_refusal(run_as_typed({"new", dir.path()}), 2, {"train.cpp exists already"});
  EXPECT_EQ(read_file(mine), "mine");
  EXPECT_FALSE(exists(dir.path() / "CMakeLists.txt"));
  expect_refusal(run_as_typed({"new", mine}), 2, {"cannot write", "Not a directory"});
  expect_refusal(run_as_typed({"new"}), 2, {"ddplaunch new my_trainer"});
}

}  // namespace
