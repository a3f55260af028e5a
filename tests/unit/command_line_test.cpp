#include "launcher/cli/commands.h"

#include <gmock/gmock.h>

#include "tests/support/error_from.h"

namespace ddplaunch {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

CommandLine parse(const std::vector<std::string>& words, const Variables& environment = {}) {
  return parse_command_line(words, environment).value_or(CommandLine());
}

TEST(CommandLine, LeavesEverythingAfterTheProgramToIt) {
  const auto line =
      parse({"--nproc=2", "train.so", "--nproc", "9", "--help", "", "a b", "--", "-x"});
  EXPECT_EQ(line.nproc.ranks, 2);
  EXPECT_EQ(line.program, "train.so");
  EXPECT_THAT(line.arguments, ElementsAre("--nproc", "9", "--help", "", "a b", "--", "-x"));
}

TEST(CommandLine, TakesAProgramAfterTwoDashes) {
  const auto line = parse({"--nproc", "2", "--", "-odd.so", "--nproc", "3"});
  EXPECT_EQ(line.program, "-odd.so");
  EXPECT_THAT(line.arguments, ElementsAre("--nproc", "3"));
}

TEST(CommandLine, ReadsChoicesInAnyCase) {
  const auto line = parse({"--nproc", "Auto", "--device", "CUDA", "--backend", " NCCL", "t.so"});
  EXPECT_EQ(line.nproc.mode, RankCount::kAuto);
  EXPECT_EQ(line.settings.device, DeviceKind::kCuda);
  EXPECT_EQ(line.settings.backend, BackendKind::kNccl);
}

TEST(CommandLine, ReadsAListOfGpusAsPeopleTypeIt) {
  for (const char* list : {"2,3,4", " 2, 3 ,4, ", "2 3 4", "2-4", "cuda:2,CUDA:3,4", "2,3-4\r"}) {
    EXPECT_THAT(parse({"--devices", list, "t.so"}).settings.devices, ElementsAre(2, 3, 4)) << list;
  }
}

TEST(CommandLine, FlagsWinOverVariablesAndOverEarlierFlags) {
  const Variables environment{{"DDPLAUNCH_BACKEND", "gloo"}, {"DDPLAUNCH_DEVICE", "cuda"}};
  const auto line = parse({"--device", "auto", "--device", "cpu", "t.so"}, environment);
  EXPECT_EQ(line.settings.backend, BackendKind::kGloo);
  EXPECT_EQ(line.settings.device, DeviceKind::kCpu);
}

TEST(CommandLine, NamesEachMistake) {
  const auto error = [](const std::vector<std::string>& words) {
    return error_from([&] { parse(words); });
  };
  EXPECT_THAT(error({}), HasSubstr("no program"));
  EXPECT_THAT(error({"--nproc"}), HasSubstr("--nproc"));
  EXPECT_THAT(error({"--nproc", "train.so"}), HasSubstr("is 'train.so'"));
  EXPECT_THAT(error({"--nproc", "4097", "t.so"}), HasSubstr("from 1 to 4096"));
  EXPECT_THAT(error({"--device", "tpu", "t.so"}), HasSubstr("auto, cpu, cuda"));
  EXPECT_THAT(error({"--epochs", "3", "t.so"}), HasSubstr("--epochs is not a flag"));
  EXPECT_THAT(error({"--device", "2,3", "t.so"}), HasSubstr("use --devices"));
  EXPECT_THAT(error({"--devices", "1,0-2", "t.so"}), HasSubstr("GPU 1 twice"));
  EXPECT_THAT(error({"--devices", "3-1", "t.so"}), HasSubstr("from 3 to 127"));
  EXPECT_THAT(error({"--devices", "-1", "t.so"}), HasSubstr("is '-1'"));
  EXPECT_THAT(error({"--devices", ",", "t.so"}), HasSubstr("is empty"));
  EXPECT_THAT(error({"--nproc", "2", "check"}), HasSubstr("ddplaunch check --nproc 2"));
  EXPECT_THAT(error({"train"}), HasSubstr("./train"));
}

}  // namespace
}  // namespace ddplaunch
